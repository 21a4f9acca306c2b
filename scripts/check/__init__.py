"""Checks that are too long for the tests, or that need other runtimes."""
