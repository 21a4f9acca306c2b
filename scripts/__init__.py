"""Tools for developers. Run one from the top of the project: `python -m scripts.check.fuzz`."""
