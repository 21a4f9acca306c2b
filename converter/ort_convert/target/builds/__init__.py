"""The operator configs of reduced builds of the runtime."""
