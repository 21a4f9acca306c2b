"""How close a converted model's outputs are over many samples, in the memory of one."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ort_convert.examining.verifying.running import REARRANGING, flatten, forms, gap, kinds
from ort_convert.examining.verifying.trials import Trial
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Graph
from ort_convert.results import OutputComparison

# The relative error from which a file with such weights counts as broken.
MOST_ERROR = {"float16": 0.02, "int8": 0.2, "int4": 0.5}
LEAST_AGREEMENT = 0.8  # The same, of labels.
MASKED = 1e6  # From this size, a value that both sides have is a mask, and would hide the rest.
SMALL_MASK = 9e3  # The same, of -10000 plus a score, if all other values are far smaller.
LEAST_MARKS = 20  # Fewer labels other than 0 may all be near ties.
SCORES = ("logit", "score", "prob", "class")


class Gates(NamedTuple):
    cosine: float | None = None
    agreement: float | None = None

    def __bool__(self) -> bool:
        return self != (None, None)


class Sums(NamedTuple):
    """Of products of the source's values and the converted model's."""

    source: float
    converted: float
    both: float
    difference: float

    @property
    def relative_error(self) -> float:
        if not self.difference:
            return 0
        return math.sqrt(self.difference / self.source) if 0 < self.source < math.inf else math.inf

    @property
    def cosine(self) -> float:
        length = math.sqrt(self.source) * math.sqrt(self.converted)
        if not self.difference or not 0 < length < math.inf:
            return float(not self.difference)
        return max(-1, min(1, self.both / length))


UNLIKE = Sums(0, 0, 0, math.inf)


def sums_of(expected: Any, actual: Any) -> Sums:
    left, right = flatten(expected), flatten(actual)
    if forms(left) != forms(right):
        return UNLIKE
    total = np.zeros(4)
    with np.errstate(all="ignore"):
        for one, other in zip(left, right, strict=True):
            if one.dtype.kind not in "fiub":
                total[3] += 0 if np.array_equal(one, other) else math.inf
                continue
            a, b = one.astype(np.float64).ravel(), other.astype(np.float64).ravel()
            is_plain = abs(a) < _least_mask(a)
            is_masked = ~is_plain & np.isclose(b, a, 1e-3, 0, equal_nan=True)
            if is_plain.any() or not np.isfinite(a).all():
                a, b = a[~is_masked], b[~is_masked]
            total += a @ a, b @ b, a @ b, (a - b) @ (a - b)
    return Sums(*total.tolist()) if np.isfinite(total).all() else UNLIKE


def _least_mask(values: Array) -> float:
    is_between = (values > -SMALL_MASK) & (abs(values) > SMALL_MASK / 10)
    return MASKED if is_between.any() else SMALL_MASK


class _Output:
    def __init__(self, choice_axis: int | None) -> None:
        self.choice_axis = choice_axis
        self.squares = self.differences = self.largest = 0.0
        self.cosine, self.worst, self.worst_error = 1.0, "", -1.0
        self.choices = self.agreed = 0
        self.marks = self.agreed_marks = 0  # The same, of labels that are not 0 on both sides.
        self.strays: Counter[float] = Counter()  # By the limit that a sample's direction is beyond.
        self.samples = 0
        self.is_float = self.is_resized = False

    def add(self, label: str, expected: Any, actual: Any) -> float:
        sums, left, right = sums_of(expected, actual), flatten(expected), flatten(actual)
        self.is_float |= any(array.dtype.kind == "f" for array in left)
        self.is_resized |= forms(left) != forms(right) and kinds(left) == kinds(right)
        self.squares += sums.source
        self.differences += sums.difference
        self.largest = max(self.largest, gap(left, right))
        self.cosine = min(self.cosine, sums.cosine)
        self.samples += 1
        self.strays.update(
            most for most in MOST_ERROR.values() if sums.cosine < math.sqrt(1 - most**2)
        )
        if sums.relative_error > self.worst_error:
            self.worst, self.worst_error = label, sums.relative_error
        if len(left) == 1 and (chosen := self._chosen(left[0])) is not None:
            self.choices += chosen.size
            if forms(left) == forms(right):
                self.agreed += int(np.sum(chosen == self._chosen(right[0])))
                if left[0].dtype.kind in "iub":
                    is_marked = (left[0] != 0) | (right[0] != 0)
                    self.marks += int(np.sum(is_marked))
                    self.agreed_marks += int(np.sum(is_marked & (left[0] == right[0])))
        return sums.relative_error

    def is_unbroken(self, most: float) -> bool:
        """A few loud samples, or a background of zeros, must not carry the rest."""
        if self.is_float:
            error = Sums(self.squares, 0, 0, self.differences).relative_error
            return error <= most and 2 * self.strays[most] <= self.samples
        keeps_marks = self.marks < LEAST_MARKS or 2 * self.agreed_marks >= self.marks
        return not self.largest or (
            keeps_marks and self.agreed >= LEAST_AGREEMENT * self.choices > 0
        )

    def _chosen(self, array: Array) -> Array | None:
        axis = self.choice_axis
        if array.dtype.kind != "f":
            return array
        is_choice = axis is not None and -array.ndim <= axis < array.ndim and array.shape[axis] > 1
        return np.asarray(array.argmax(axis)) if is_choice else None

    def figures(self) -> dict[str, Any]:
        error = Sums(self.squares, 0, 0, self.differences).relative_error
        return {
            "relative_error": error if self.is_float and math.isfinite(error) else None,
            "cosine": self.cosine if self.is_float else None,
            "agreement": self.agreed / self.choices if self.choices else None,
            "worst_sample": self.worst,
        }


class Accuracy:
    def __init__(self, graph: Graph) -> None:
        self._outputs = {name: _Output(_choice_axis(graph, name)) for name in graph.outputs}
        self.worst: Trial | None = None
        self._worst_error = -1.0

    def add(self, trial: Trial, actual: Mapping[str, Any]) -> None:
        for name, expected in trial.expected.items():
            error = self._outputs[name].add(trial.label, expected, actual.get(name))
            if error > self._worst_error:
                self.worst, self._worst_error = trial, error

    def beside(self, found: OutputComparison) -> OutputComparison:
        output = self._outputs.get(found.name)
        return replace(found, **output.figures()) if output else found

    def judged(
        self, form: str, gates: Gates, is_real: bool, has_tolerance: bool
    ) -> Iterator[OutputComparison]:
        """By the gates that apply to an output. With none, nor a tolerance, it must be unbroken."""
        for name, output in self._outputs.items() if self.worst else ():
            largest = output.largest if math.isfinite(output.largest) else None
            found = self.beside(OutputComparison(name, True, largest, input_set=output.worst))
            pairs = (found.cosine, gates.cosine), (found.agreement, gates.agreement)
            passes = [
                have >= least for have, least in pairs if have is not None and least is not None
            ]
            if passes:
                yield replace(
                    found, matches=all(passes) and (largest is not None or output.is_resized)
                )
            elif not has_tolerance:
                holds = output.is_unbroken(MOST_ERROR.get(form, max(MOST_ERROR.values())))
                # On noise, a label is a near tie.
                is_sure = bool(form) and not output.is_resized and (output.is_float or is_real)
                yield replace(found, matches=holds, judged=holds or is_sure)


def idle_gates(gates: Gates, outputs: tuple[OutputComparison, ...]) -> Iterator[str]:
    """A gate that no output has a figure for could never fail."""
    if outputs and gates.cosine is not None and all(o.cosine is None for o in outputs):
        yield "No output holds floats, so --min-cosine has nothing to judge. Use --min-agreement."
    if outputs and gates.agreement is not None and all(o.agreement is None for o in outputs):
        yield "No output is a label or a row of scores, so --min-agreement has nothing to judge."


def _choice_axis(graph: Graph, name: str) -> int | None:
    """The axis of an output's classes, if its last nodes or its name show that it scores some."""
    makers = {output: node for node in graph.nodes for output in node.outputs}
    node, is_moved = makers.get(name), False
    while node and node.operation.label in (
        *REARRANGING,
        "Cast",
        "DequantizeLinear",
        "QuantizeLinear",
    ):
        is_moved |= node.operation.label == "Transpose"
        node = makers.get(node.inputs[0])
    label = node.operation.label if node else ""
    if node and label in ("Softmax", "LogSoftmax"):
        return None if is_moved else int(node.operation.get("axis", -1))
    terms = [makers.get(x) for x in node.inputs] if node and label == "Add" else [node]
    found = {term.operation.label for term in terms if term} - {"Constant"}
    is_linear = found in ({"Gemm"}, {"MatMul"}) and not is_moved
    if not is_linear and not any(word in name.lower() for word in SCORES):
        return None
    return 1 if label in ("Conv", "ConvTranspose", "Resize") and not is_moved else -1
