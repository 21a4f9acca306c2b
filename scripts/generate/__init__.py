"""Renew the generated files of the package."""
