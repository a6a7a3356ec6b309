"""Devices, and the runtimes that execute a typed graph on them."""
