"""The two directions, stage by stage."""
