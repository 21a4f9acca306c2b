"""What the format and a release can take; wiring, and its faults."""
