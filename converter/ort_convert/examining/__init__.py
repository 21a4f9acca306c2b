"""Look at a model without changing it: verify, profile, inspect and validate."""
