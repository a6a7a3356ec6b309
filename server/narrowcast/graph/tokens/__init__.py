"""The proof that padding cannot change a model's answers. `tracker.py` walks the graph."""
