"""Reduced builds of the runtime: their operator configs, and what they lack for a model."""
