"""The protocol's REST form."""
