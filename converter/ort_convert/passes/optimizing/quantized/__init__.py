"""The rules for quantised models, and what they share."""
