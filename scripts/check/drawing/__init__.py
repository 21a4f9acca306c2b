"""Draw small graphs that are rich in what the optimiser's rules match, and in near misses of it.

To add a family, write a module of `@pattern` functions and import it here.
"""

from scripts.check.drawing import activations, claims, control_flow, layers, layout, norms, rounding  # noqa: F401
from scripts.check.drawing.builder import Drawn, draw

__all__ = ["Drawn", "draw"]
