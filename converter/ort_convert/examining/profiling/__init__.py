"""What a model costs in the installed runtime: time and memory."""
