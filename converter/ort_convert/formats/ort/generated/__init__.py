"""The output of flatc. Regenerate it with scripts/generate/bindings.py."""
