"""Where a difference begins, by the values that the source and the converted file both have."""

import glob
import math
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ort_convert.examining.verifying.accuracy import sums_of
from ort_convert.examining.verifying.flow import WIDENED, name_of
from ort_convert.examining.verifying.running import HALF_TOLERANCE, REARRANGING
from ort_convert.examining.verifying.twins import Twins, Values
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read
from ort_convert.results import Location
from ort_convert.target.operators.traits import Trait, has

ROUNDING = 1e-5  # The relative error that is no stray yet.
SHARE_OF_FINAL = 0.02  # Of the outputs' error. A smaller stray is hardly its cause.
PARALLEL = 1 - 1e-9  # The cosine of a value with a multiple of itself.
CONVERTING = ("Cast", "DequantizeLinear", "QuantizeLinear")


class Locator:
    def __init__(self, twins: Twins) -> None:
        self.twins, self.source = twins, twins.source.flow

    def _errors(self, found: Values) -> dict[str, float]:
        """In running order, by the names in the converted file."""
        twins = self.twins
        names = dict.fromkeys([*twins.cuts, *twins.origins])
        return {
            name: sums_of(twins.expected[name], found[name]).relative_error
            for name in names
            if name not in twins.drawn
        }

    def _rounding(self, name: str) -> float:
        is_half = any(map(self.twins.is_half, self.twins.source_part(name)))
        return HALF_TOLERANCE if is_half else ROUNDING

    def _is_layer(self, node: Node) -> bool:
        """Whether it applies weights."""
        label, varying = node.operation.label, self.source.varying
        fixed = [x and x not in varying for x in node.inputs]
        return (has(label, Trait.WEIGHS) and any(fixed[:2])) or (
            label == "Gather" and bool(fixed[0])
        )

    def first_stray(self) -> tuple[Location, list[Node]] | None:
        errors = self._errors(self.twins.free)
        final = max((errors.get(name, 0) for name in self.source.graph.outputs), default=0)
        least = SHARE_OF_FINAL * min(final, 1)
        strays = self._lasting(
            {n: error >= min(final, max(self._rounding(n), least)) for n, error in errors.items()}
        )
        if not (final and strays):
            return None
        stray, part = strays[0], self.twins.source_part(strays[0])
        suspect = self._suspects(part, stray)[0]
        return _location(suspect, part, self.twins.origins[stray], errors[stray]), part

    def _lasting(self, is_stray: Mapping[str, bool]) -> list[str]:
        """Those from which an output is reached by strays alone. Others are set right again."""
        leads = set(self.source.graph.outputs)
        for node in reversed(self.twins.converted.flow.nodes):
            if any(name in leads and is_stray.get(name, True) for name in node.outputs):
                leads.update(names_read(node))
        return [name for name, strays in is_stray.items() if strays and name in leads]

    def _suspects(self, part: list[Node], value: str) -> list[Node]:
        layers = list(filter(self._is_layer, part))
        if len(layers) > 1:
            cleared = set(self.source.part_before(self._sound(part, value), self.twins.ends))
            layers = [node for node in layers if node not in cleared] or layers
        computing = [
            node for node in part if node.operation.label not in (*REARRANGING, *CONVERTING)
        ]
        return layers or computing or part

    def _sound(self, part: list[Node], value: str) -> Iterable[str]:
        """Values of the part that the converted file has too, but renamed and perhaps scaled."""
        twins = self.twins
        source, converted = twins.source, twins.converted
        inner = [
            n for node in part for n in node.outputs if n in source.tensors.keys() - twins.ends
        ]
        before = converted.flow.part_before([value], twins.origins)
        others = [n for node in before for n in node.outputs if n in converted.tensors]
        expected, actual = source.values(twins.feeds, inner), converted.values(twins.feeds, others)
        for name in filter(lambda name: _is_lively(expected[name]), inner):
            flat = expected[name].ravel()
            pairs = (sums_of(flat, actual[other].ravel()) for other in others)
            if any(abs(sums.cosine) > PARALLEL for sums in pairs):
                yield name

    def layer_errors(self) -> list[Location]:
        """Each part runs on the source's own values, so its error is none that it has inherited."""
        found = []
        for name, error in self._errors(self.twins.by_parts()).items():
            part = self.twins.source_part(name)
            layers = list(filter(self._is_layer, part))
            if layers and _is_float(self.twins.expected[name]) and error > self._rounding(name):
                flags = " ".join(_sparing(name_of(node)) for node in layers)
                found.append(_location(layers[0], part, self.twins.origins[name], error, flags))
        return sorted(found, key=lambda place: -(place.relative_error or math.inf))


def _sparing(name: str) -> str:
    """The flag, such that it still matches once it has been printed and pasted."""
    if not name.isprintable():
        name = "".join(c if c.isprintable() else "?" for c in glob.escape(name))
    return f"--keep-float{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"


def _is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def _is_lively(array: Any) -> bool:
    return bool(_is_float(array) and array.size > 1 and array.min() < array.max())


def _location(node: Node, part: list[Node], value: str, error: float, remedy: str = "") -> Location:
    return Location(
        node=name_of(node),
        op_type=node.operation.op_type,
        nodes=tuple(dict.fromkeys(map(name_of, part))),
        value=value.removesuffix(WIDENED),
        relative_error=error if math.isfinite(error) else None,
        remedy=remedy,
    )
