"""Summarise and validate a model of either format."""
