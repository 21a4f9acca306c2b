"""Shape inference with symbolic sizes, which follows the small integers that a graph computes."""
