"""The way from each format to the other, stage by stage."""
