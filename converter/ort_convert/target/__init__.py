"""What a file is for: the runtime's operators and releases, its providers and its builds."""
