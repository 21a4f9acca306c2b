"""The output of flatc. Regenerate it with scripts/generate_bindings.py."""
