"""Open files, and payloads that pass through without being held."""
