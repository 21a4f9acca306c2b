"""Shape inference with symbolic sizes, which follows the small integers that a graph computes."""

from ort_convert.target.shapes.engine import ShapeInference
from ort_convert.target.shapes.nodes import Inferred

__all__ = ["Inferred", "ShapeInference"]
