"""The store, the life of each variant, and conversion jobs."""
