"""Store weights in fewer bits. This is the one stage that changes what a model computes."""

from ort_convert.passes.compressing.driver import Choice, compress
from ort_convert.passes.compressing.names import Names

__all__ = ["Choice", "Names", "compress"]
