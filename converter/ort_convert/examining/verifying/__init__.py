"""Compare two models: field by field, and by running both."""
