"""Check that the format can hold a model and that a release can run it, and wire it."""
