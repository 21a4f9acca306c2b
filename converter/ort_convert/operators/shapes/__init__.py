"""Shape inference with symbolic sizes, which follows the small integers that a graph computes."""

from ort_convert.operators.shapes.engine import Shapes
from ort_convert.operators.shapes.nodes import Inferred

__all__ = ["Inferred", "Shapes"]
