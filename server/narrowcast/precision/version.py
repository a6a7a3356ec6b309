"""Light to import, because the registry puts it in every cache key."""

# Raise it whenever the same model, samples and recipe could give another graph or another verdict.
CONVERTER_VERSION = 8
