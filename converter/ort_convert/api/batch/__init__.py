"""Many models at once: folders, workers and updates."""
