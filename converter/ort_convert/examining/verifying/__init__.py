"""Compare two models: field by field in difference.py, and by running both in comparing.py."""
