"""Judge an output that differs by running each part of the file on the source's own values.

Many sound models magnify a change in a last bit, so their outputs differ by more than rounding. A
part that starts from the source's values inherits no difference, and a fault in it stands out.
Sound parts prove little if their rounding changes the result, so that drift is judged too.
"""

import platform
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ort_convert.errors import quote
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.examining.verifying.twins import name_of, rounds_input, weight_count
from ort_convert.examining.verifying.verdicts import DIFFERENT, SAME, Finding, Verdict, unsure
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs, names_read
from ort_convert.passes.optimizing.quantized.saturation import KERNELS
from ort_convert.running import measures
from ort_convert.running.dataflow import draws_random, with_inner
from ort_convert.running.input_sets import InputSet
from ort_convert.running.measures import deviation, dot_products, flatten, same_shapes
from ort_convert.running.session import Values

MOST_ROUNDS = 4
NUDGED_BIT = 21  # A nudge flips this bit of a float's fraction, counted from the point.
FEW_BITS = 10  # Values with no more bits may be masks, counts or pixels, which have no rounding.
MARGIN = 8  # A part is sensitive if its error is at most so many times what a nudge causes.
LEEWAY = 10  # A sensitive part passes up to so many times its limit.
MOST_STEPS = 2  # A part may be off by so many steps if it has several quantisers, which can merge.
MOST_RATIO = 100  # An element of an output that is not quantised may drift by so many limits.
# Rounding may add up to such a relative error, and change such a share of a node's choices.
FLOAT_DRIFT, HALF_DRIFT, QUANTISED_DRIFT = 1e-3, 0.02, 0.25
QUANTISING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
IS_ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
OVERFLOW = "the file's 8-bit products overflow on this CPU, which lacks VNNI"
COARSE = "this processor's 8-bit kernels round their input more coarsely"


class PartJudge:
    def __init__(self, pair: ModelPair, inputs: InputSet, is_replayed: bool) -> None:
        self._pair, self._inputs = pair, inputs
        self._twins = twins = pair.twins(inputs.feeds, is_replayed)
        # Only the outputs and the choices are needed again, and they take far less memory.
        kept = {*twins.converted.graph.outputs, *twins.choices()}
        twins.actual = {name: value for name, value in twins.actual.items() if name in kept}
        self._steps = _quantisation_steps(twins.source.graph, pair.constants)
        self._after_quantiser = twins.source.flow.values_after(_quantises)
        self._after_half = twins.source.flow.values_after(twins.is_half)
        self._after_rounded_input = twins.plain_converted.flow.values_after(rounds_input)

    def findings(
        self, outputs: Collection[str], actual: Values, note: Callable[[str], None]
    ) -> dict[str, Finding]:
        """A finding for each of these outputs. For one that passes, a note says why it differs."""
        findings = self._worst_parts(outputs)
        for name in [name for name in outputs if findings[name] == SAME]:
            drift = self._drift(name, actual[name])
            findings[name] = max(drift, default=SAME, key=lambda finding: finding.verdict)
            if findings[name] == SAME:
                note(self._explanation(name))
        doubt = unsure("an inner value is too large for float16")
        return {n: min(findings[n], doubt) for n in findings} if self._twins.overflows else findings

    def _worst_parts(self, outputs: Collection[str]) -> dict[str, Finding]:
        """For each output, the worst of the parts that lead to it.

        A twin that differs may be another value under an old name. So further rounds pass such
        values on as they are. If one was wrong, that shows in the parts behind it.
        """
        twins, best = self._twins, dict.fromkeys(outputs, DIFFERENT)
        inner = set(twins.tensors) - set(twins.source.graph.outputs)
        passed_on: Values = {}
        for rounds_left in reversed(range(MOST_ROUNDS)):
            found = twins.run_parts(passed_on)
            # A tiny value may be a scale, so its error counts until later parts show its effect.
            strict = inner if rounds_left else ()
            parts = {n: self._judge_part(n, found[n], n in strict) for n in twins.expected}
            for name, value in passed_on.items():
                if not measures.largest_difference(value, found[name]):
                    parts[name] = SAME
            for output in outputs:
                worst = max(parts[name] for name in twins.leading_to(output))
                best[output] = min(best[output], worst)
            differing = {name for name in inner if parts[name] != SAME}
            if max(best.values()) == SAME or not differing:
                break
            for name in differing:  # A value may differ only because its part read a false twin.
                if all(differing.isdisjoint(names_read(n)) for n in twins.converted_part(name)):
                    passed_on[name] = found[name]
            del found
        return best

    def _judge_part(self, name: str, found: Any, is_strict: bool) -> Finding:
        twins, wanted = self._twins, self._twins.expected[name]
        if deviation(wanted, found, is_strict=is_strict).ratio <= 1:
            return SAME
        part, own = twins.source_part(name), twins.source_names[name]
        nodes = [inner for node in part for inner in with_inner(node)]
        # A quantiser that reads one of the source's own values gives just what the source does.
        made = {value for node in nodes for value in node.outputs}
        quantisers = [node for node in nodes if _quantises(node) and node.inputs[0] in made]
        step = self._steps.get(own, 0) * min(len(quantisers), MOST_STEPS)
        limits = step, any(map(twins.is_half, nodes)), is_strict
        if (ratio := deviation(wanted, found, *limits).ratio) <= twins.leeway:
            return SAME
        place = quote(name_of(part[-1]) if part else name)
        if any(map(draws_random, nodes)) and same_shapes(wanted, found):
            return unsure(f"the random numbers before {place} cannot be repeated")
        rounds_inside = len(quantisers) > bool(step)  # `step` has allowed for the last quantiser.
        if not (rounds_inside and dot_products(wanted, found).relative_error <= QUANTISED_DRIFT):
            nudged = deviation(twins.in_source[own], self._nudged[own], *limits)
            if ratio > MARGIN * nudged.ratio:
                return DIFFERENT
        return SAME if ratio <= LEEWAY else unsure(f"the nodes up to {place} magnify rounding")

    @cached_property
    def _nudged(self) -> Values:
        """What the source's own parts give if the last bits of their inputs change."""
        twins, source = self._twins, self._twins.source
        fed = {n: _nudge(twins.in_source[n]) for n in source.tensors if n in twins.source_twins}
        return source.run({name: _nudge(value) for name, value in twins.feeds.items()}, fed, fed)

    def _drift(self, output: str, actual: Any) -> Iterator[Finding]:
        """What speaks against an output whose parts are all sound."""
        twins = self._twins
        if IS_ON_ARM and output in self._after_half:
            # Here the source runs in float16 kernels, and the file's twins in float32.
            pair = map(flatten, (self._inputs.expected[output], twins.expected[output]))
            if dot_products(*pair).relative_error > HALF_DRIFT:
                yield unsure("on this processor, the source loses much in float16")
        elif not self._reads_source_right(output):
            yield DIFFERENT
        elif output not in self._after_rounded_input and _differs(twins.actual[output], actual):
            flow = twins.plain_converted.flow
            overflows = output in flow.values_after(lambda node: node.operation.label in KERNELS)
            yield unsure(COARSE if IS_ON_ARM else OVERFLOW) if overflows else DIFFERENT
        yield from filter(None, map(self._inner_faults.get, twins.leading_to(output)))
        if self._has_drifted(output, actual):
            yield unsure("the model magnifies rounding")

    def _reads_source_right(self, output: str) -> bool:
        """The twins come from the source as we read it, so that must give the source's outputs."""
        twins, expected = self._twins, self._inputs.expected[output]
        if not _differs(expected, twins.expected[output]):
            return True
        return not _differs(expected, twins.plain_source.run(twins.feeds, ())[output])

    def _has_drifted(self, output: str, actual: Any) -> bool:
        left, right = flatten(self._twins.expected[output]), flatten(actual)
        if not same_shapes(left, right):
            return True
        most = self._most_drift(output)
        ratio = deviation(left, right, self._steps.get(output, 0), most == HALF_DRIFT).ratio
        if ratio <= 1 or not any(array.dtype.kind == "f" for array in left):
            return False
        if most == QUANTISED_DRIFT:
            return dot_products(left, right).relative_error > most
        if len(left) == 1:  # An offset that all elements share would hide the error.
            ours, theirs = left[0].astype(float), right[0].astype(float)
            plain = ours[~measures.masks_in(ours)]
            offset = np.median(plain) if plain.size >= measures.LEAST_SLICE else 0
            left, right = [ours - offset], [theirs - offset]
        return ratio > MOST_RATIO or dot_products(left, right).relative_error > most

    def _most_drift(self, name: str) -> float:
        own = self._twins.source_names[name]
        if name in self._after_rounded_input or own in self._after_quantiser:
            return QUANTISED_DRIFT
        return HALF_DRIFT if own in self._after_half else FLOAT_DRIFT

    @cached_property
    def _inner_faults(self) -> dict[str, Finding]:
        """The twins with too many changed choices, or whose input only the file rounds."""
        twins, found = self._twins, {}
        for name, node in twins.choices().items():
            expected, actual = twins.expected[name], twins.actual[name]
            most = self._most_drift(name)
            if most == QUANTISED_DRIFT or expected.shape != actual.shape:
                continue
            if np.sum((expected != actual) & ~np.isnan(expected)) > most * actual.size:
                found[name] = unsure(f"rounding changes the choices of {quote(name_of(node))}")
        for name in self._after_rounded_input.intersection(twins.source_names):
            if products := self._rounded_only_by_file(name):
                cause = f"the file rounds the input of {products}, where the runtime is exact"
                found[name] = Finding(Verdict.DIFFERENT, cause)
        return found

    def _rounded_only_by_file(self, name: str) -> str:
        """The products of a part whose input the file rounds, and a session of the source not."""
        twins = self._twins
        part = twins.plain_converted.flow.nodes_before(name, twins.source_names)
        if not any(rounds_input(inner) for node in part for inner in with_inner(node)):
            return ""
        types = {n: t for graph in all_graphs(twins.source.graph) for n, t in graph.types.items()}
        counts = {}
        for node in (inner for outer in twins.source_part(name) for inner in with_inner(outer)):
            if node.operation.op_type.startswith(("MatMul", "Gemm")):
                shape = shape_of(types.get(node.inputs[1])) or ()
                sizes = (size if isinstance(size, int) else 0 for size in shape)
                counts[name_of(node)] = weight_count(node) or prod(sizes)
        is_default = not self._pair.rounded_by_default.isdisjoint(counts.values())
        return "" if is_default else ", ".join(map(quote, counts or [name]))

    def _explanation(self, output: str) -> str:
        if output in self._after_rounded_input:
            return "The file rounds the inputs of some products, as the runtime does by default."
        if _differs(self._inputs.expected[output], self._twins.expected[output]):
            if IS_ON_ARM:
                return "On this processor, the source's kernels round more than the file's."
            return "The source's 8-bit products overflow on this CPU. The file's are right."
        return "Rounding adds up in this model. On the source's values, each part agrees."


def _quantisation_steps(graph: Graph, weights: Mapping[str, Any]) -> dict[str, float]:
    """For each quantised value, the distance between two neighbouring numbers that it can hold."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    steps = {}
    for name in producers:
        node = producers.get(name)
        while node and node.operation.label in measures.REARRANGING:
            node = producers.get(node.inputs[0])
        if node and node.operation.op_type == "QuantizeLinear":
            steps[name] = 1.0
        elif node and node.operation.op_type == "DequantizeLinear":
            values, scale = node.inputs[:2]
            if values in producers and scale in weights:  # Stored or given values are exact.
                steps[name] = measures.magnitude(weights[scale])
    return steps


def _differs(expected: Any, actual: Any) -> bool:
    return deviation(expected, actual).ratio > 1


def _quantises(node: Node) -> bool:
    return node.operation.op_type.startswith(QUANTISING)


def _nudge(value: Any) -> Any:
    """Flip a last bit. Equal values stay equal, or a constant channel would seem sensitive."""
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.float64):
        return value
    bits, length = value.view(f"u{value.itemsize}"), np.finfo(value.dtype).nmant
    tail, last = (bits.dtype.type(2 ** (length - place)) for place in (FEW_BITS, NUDGED_BIT))
    return np.where(bits % tail, bits ^ last, bits).view(value.dtype)
