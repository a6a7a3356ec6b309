"""The supervised processes in which engines run. `host` is their program; the rest is the server's side."""
