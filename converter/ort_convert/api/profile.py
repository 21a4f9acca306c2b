"""The function behind `profile`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ort_convert.examining.profiling.measuring import measure
from ort_convert.findings import Profile
from ort_convert.graph.streams.progress import Progress, listening
from ort_convert.graph.streams.source import StrPath
from ort_convert.pipeline.options import Options


def profile(
    model: StrPath,
    other: StrPath | None = None,
    *,
    inputs: Mapping[str, Any] | StrPath | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seconds: float = 3,
    threads: int = 1,
    custom_op_library: StrPath | None = None,
    on_progress: Progress | None = None,
) -> Profile:
    """Time an `.onnx` or `.ort` file in the installed ONNX Runtime, or two of them in turns.

    Args:
        inputs: As for `verify`. Of a folder, the first sample is taken.
        dims: Sizes for the named dimensions of inputs that are made up.
        shapes: Whole shapes for those.
        seconds: How long to take turns for.
        threads: The threads that one run may use.
    """
    if not 0 <= seconds < math.inf or threads < 1:
        raise ValueError("seconds is a finite number, 0 or more, and threads is 1 or more")
    paths = [Path(path) for path in (model, other) if path is not None]
    options = Options.of({"dims": dims, "shapes": shapes, "custom_op_library": custom_op_library})
    with listening(on_progress):
        return measure(paths, inputs, options, seconds, threads)
