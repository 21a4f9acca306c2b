"""The editor and the emitter, which lowering, optimising and lifting share."""
