"""Model files on disk: telling them apart, external data, and writes that cannot half fail."""
