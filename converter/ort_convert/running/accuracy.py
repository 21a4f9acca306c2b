"""The error of a model's outputs over many samples. No sample's values are kept."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ort_convert.errors import ConvertError, listed, quote
from ort_convert.findings import Flip
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Graph
from ort_convert.running import measures
from ort_convert.running.measures import DotProducts, finite, flatten
from ort_convert.running.session import Values
from ort_convert.running.waveforms import is_waveform, spectrum

DEFAULT_ERROR = 0.1  # Beyond this, a lossy file is in doubt unless the user sets a limit.
SCORE_WORDS = ("logit", "score", "prob", "class")
LEAST_MARKS = 20  # Fewer labels other than 0 may all be near ties.


def matching(names: Sequence[str], pattern: str) -> list[str]:
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]


def picked_outputs(names: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """The outputs that the patterns match, or all if there is no pattern."""
    picked: set[str] = set()
    for pattern in patterns:
        if not (found := matching(names, pattern)):
            raise ConvertError(
                f"--outputs {quote(pattern)} matches no output. Give one of {listed(names)}, with "
                "* for any text."
            )
        picked.update(found)
    return [name for name in names if name in picked or not picked]


class Accuracy:
    """The measures of the outputs that the patterns pick from the source's graph."""

    def __init__(self, graph: Graph, patterns: Iterable[str] = ()) -> None:
        names = picked_outputs(graph.outputs, patterns)
        self.outputs = {name: OutputAccuracy(graph, name) for name in names}

    def add(self, label: str, expected: Values, actual: Values) -> None:
        for name, output in self.outputs.items():
            output.add(label, expected[name], actual.get(name))

    @property
    def error(self) -> float:
        """The largest error of any output, which is what `max_error` limits."""
        return max((output.error for output in self.outputs.values()), default=0)


class OutputAccuracy:
    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name = graph, name
        self._class_axis, self._threshold = _scoring(graph, name)
        self._total = DotProducts(0, 0, 0, 0)
        self.largest_difference, self.lowest_cosine = 0.0, 1.0
        self.errors: dict[str, float] = {}  # Each sample's relative error.
        self.flips: dict[str, Flip] = {}
        self.choices = self.same_choices = 0  # A choice is a label, or the top score of a row.
        self.marks = self.same_marks = 0  # A mark is a label that is not 0 on both sides.
        self.is_float = self.is_waveform = self.is_resized = False
        self.is_broken = False  # It is missing, has another type, or has NaN that the source lacks.

    @property
    def error(self) -> float:
        """The RMS difference over the RMS, of a waveform's spectrum; or the labels' changed share.

        A background of zeros must not make up for the other labels.
        """
        if self.is_float or not self.choices:
            return self._total.relative_error
        lost_marks = 1 - self.same_marks / self.marks if self.marks >= LEAST_MARKS else 0
        return max((self.choices - self.same_choices) / self.choices, lost_marks)

    @property
    def agreement(self) -> float | None:
        return self.same_choices / self.choices if self.choices else None

    def add(self, label: str, expected: Any, actual: Any) -> None:
        left, right = flatten(expected), flatten(actual)
        is_alike, is_akin = measures.same_shapes(left, right), measures.same_ranks(left, right)
        self.is_resized |= is_akin and not is_alike
        has_other_type = bool(left and right) and not is_akin
        self.is_broken |= _gains_nan(left, right, is_alike) or has_other_type
        largest = measures.largest_difference(left, right)
        self.largest_difference = max(self.largest_difference, largest)
        if is_alike and self._class_axis is None and is_waveform(self._graph, self._name, expected):
            self.is_waveform, left, right = True, [spectrum(expected)], [spectrum(actual)]
        self.is_float |= any(array.dtype.kind == "f" for array in left)
        products = measures.dot_products(left, right)
        self._total = DotProducts(*map(sum, zip(self._total, products, strict=True)))
        self.lowest_cosine = min(self.lowest_cosine, products.cosine)
        self.errors[label] = max(self.errors.get(label, 0), products.relative_error)
        if len(left) == 1:
            self._count_choices(label, left[0], right[0] if is_alike else None)

    def _count_choices(self, label: str, expected: Array, actual: Array | None) -> None:
        if (chosen := self._chosen(expected)) is None:
            return
        changed = np.asarray(chosen != self._chosen(actual) if actual is not None else True)
        count = int(changed.sum()) if actual is not None else chosen.size
        self.choices += chosen.size
        self.same_choices += chosen.size - count
        margin = None
        if count and actual is not None and (scores := self._scores(expected)) is not None:
            best = np.sort(scores[changed].astype(np.float64))[:, -2:]
            with np.errstate(invalid="ignore"):
                margin = finite(float(np.diff(best).max()))
        if count or actual is None:
            self.flips[label] = Flip(label, count, chosen.size, margin)
        if actual is not None and expected.dtype.kind in "iub":
            is_marked = (expected != 0) | (actual != 0)
            self.marks += int(np.sum(is_marked))
            self.same_marks += int(np.sum(is_marked & ~changed))

    def _chosen(self, array: Array) -> Array | None:
        if array.dtype.kind != "f":
            return array
        return None if (scores := self._scores(array)) is None else np.asarray(scores.argmax(-1))

    def _scores(self, array: Array) -> Array | None:
        """The scores with their classes last. A lone score competes with its threshold."""
        axis = self._class_axis
        if array.dtype.kind != "f" or axis is None or not -array.ndim <= axis < array.ndim:
            return None
        scores = np.moveaxis(array, axis, -1)
        if scores.shape[-1] == 1 and self._threshold is not None:
            return np.concatenate([np.full_like(scores, self._threshold), scores], -1)
        return scores if scores.shape[-1] > 1 else None


def _gains_nan(expected: list[Array], actual: list[Array], is_alike: bool) -> bool:
    ours, theirs = ([np.isnan(a) for a in x if a.dtype.kind == "f"] for x in (expected, actual))
    if is_alike:
        return any((new & ~old).any() for old, new in zip(ours, theirs, strict=True))
    return any(map(np.any, theirs)) and not any(map(np.any, ours))


def _scoring(graph: Graph, name: str) -> tuple[int | None, float | None]:
    """If an output holds scores: the axis of its classes, and where a lone score changes class."""
    producers = {output: node for node in graph.nodes for output in node.outputs}
    node, is_moved = producers.get(name), False
    while node and node.operation.label in measures.KEEPING_VALUES:
        is_moved |= node.operation.label == "Transpose"
        node = producers.get(node.inputs[0])
    label = node.operation.label if node else ""
    if node and label in ("Softmax", "LogSoftmax"):
        return None if is_moved else int(node.operation.get("axis", -1)), None
    terms = [producers.get(x) for x in node.inputs] if node and label == "Add" else [node]
    found = {term.operation.label for term in terms if term} - {"Constant"}
    is_linear = found in ({"Gemm"}, {"MatMul"}) and not is_moved
    if not is_linear and not any(word in name.lower() for word in SCORE_WORDS):
        return None, None
    threshold = 0.5 if label == "Sigmoid" else 0 if "logit" in name.lower() else None
    return 1 if label in ("Conv", "ConvTranspose", "Resize") and not is_moved else -1, threshold
