"""Run the float model on the samples: to see its values, to weigh each rounding, and to fit it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ort_convert.graph.elements import FLOAT, INT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.payloads import Payload
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.fitting import IntegerWeights, sampled_rows, to_integers
from ort_convert.passes.calibrating.grids import Families, Grid, choose_grids
from ort_convert.passes.calibrating.harm import Probe
from ort_convert.passes.calibrating.layers import Layer
from ort_convert.passes.calibrating.observing import observe, unlike_halves
from ort_convert.passes.calibrating.planning import Harms, Plan, Planner
from ort_convert.passes.calibrating.products import fit_product
from ort_convert.passes.calibrating.units import Kind, Unit
from ort_convert.passes.calibrating.writing import FIRST_WITH_AXIS, IntegerLayer, IntegerRecipe
from ort_convert.passes.compressing.recipe import Choice, Form
from ort_convert.passes.compressing.rounding import loss_of
from ort_convert.passes.compressing.uses import Role
from ort_convert.passes.optimizing.context import CPU, Policy
from ort_convert.passes.optimizing.weights import array_of
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.samples import Sample
from ort_convert.running.session import report_stage
from ort_convert.running.stepping import Steps, stepping

T = TypeVar("T")
MOST_PROBES, PROBING_TIME = 8, 2e10  # Samples, and nanoseconds for all their runs together.
UNKNOWN_HARM = 1e-5  # The harm assumed for a weight in a subgraph, which no probe reaches.


class Fit(NamedTuple):
    integers: IntegerRecipe
    products: dict[Payload, Choice]


class Study:
    def __init__(
        self,
        graph: Editor,
        units: list[Unit],
        choices: Sequence[Choice],
        samples: Sequence[Sample],
        policy: Policy,
        library: StrPath | None,
    ) -> None:
        self.graph, self.samples, self.policy, self.library = graph, samples, policy, library
        self.model, self.choices = InnerValues(graph.draft.model, library=library), choices
        names = list(dict.fromkeys(x for unit in units for x in unit.values))
        self.halves = unlike_halves(self.model, samples, names)
        order = {x: place for place, node in enumerate(graph.nodes()) for x in node.outputs}
        names.sort(key=lambda name: order.get(name, -1))
        with self._steps(samples) as steps:
            shown = _shown(names, "observing")
            self.seen = {x: observe(steps.values(x), self.halves) for x in shown}
        self.keep_only([u for u in units if all(self.seen[x].is_finite for x in u.values)])

    def keep_only(self, units: list[Unit]) -> None:
        """Plan with these units alone. All other nodes compute in float."""
        graph, policy, self.units = self.graph, self.policy, units
        self.layers = {u: Layer(graph, u.node) for u in self.units if u.kind is Kind.LAYER}
        self.families = Families(graph, self.units, has_plain_gates=policy.level != CPU)
        self.grids = self._grids(is_cautious=False)
        sizes, times = {x: seen.size for x, seen in self.seen.items()}, policy.target.platform.times
        self.planner = Planner(
            graph, self.units, self.layers, self.families.roots, sizes, self.choices, times
        )

    def harms(self, outputs: Sequence[str], weighs_all: bool) -> Harms:
        """Probe each rounding. With `weighs_all`, also those of weights outside the units."""
        values = [x for x in self.seen if x in self.grids and self.families.roots[x][0] == x]
        layers = {layer.tensor.payload: unit for unit, layer in self.layers.items()}
        others = [c for c in self.choices if c.form and c.form.type_name != "float16"]
        others = [c for c in others if weighs_all and c.uses[0].tensor.payload not in layers]
        names = [u.node.inputs[1] for u in self.layers]
        names += [x for c in others for x in self._names(c)]
        weights = {name: tensor for name in names if (tensor := self.graph.constant(name))}
        runs = max(1, len(values) + len(weights))
        count = int(np.clip(PROBING_TIME / runs / self._float_time(others), 1, MOST_PROBES))
        samples = self.samples[:: -(-len(self.samples) // count)]
        probe = Probe(self.model, outputs, values, weights, [sample.read() for sample in samples])
        harms = Harms({}, {}, {})
        with self._steps(samples) as steps:
            for name in _shown(values, "weighing values"):
                noises = (self.grids[name].rounded(x) - x for x in steps.values(name))
                harms.values[name] = probe.of_noise(name, noises)
        for unit in _shown(list(self.layers), "weighing layers"):
            harms.layers[unit] = probe.of_weights({unit.node.inputs[1]: self._disturbed(unit)})
            harms.weights[self.layers[unit].tensor.payload] = harms.layers[unit] / 2
        for choice in _shown(others, "weighing weights"):
            changed = {x: _in_eight_bits(array_of(weights[x])) for x in self._names(choice)}
            harm = probe.of_weights(changed) if changed else UNKNOWN_HARM
            harms.weights[choice.uses[0].tensor.payload] = harm
        return harms

    def fit(self, plan: Plan, choices: Sequence[Choice]) -> Fit:
        """Round layer after layer, so that each is fitted to the input that it will really get."""
        units = {unit.node: unit for unit in self.units if unit in plan.integer}
        products = {c.uses[0].node: c for c in choices if self._is_product(c)}
        inner = {name for unit in units.values() for name in unit.outputs}
        fit, layers = Fit(IntegerRecipe([*units.values()], self.grids, {}), {}), {}
        nodes = [node for node in self.graph.nodes() if node in units or node in products]
        with self._steps(self.samples) as exact, self._steps(self.samples) as lossy:
            for node in _shown(nodes, "fitting"):
                unit, x, constants = units.get(node), node.inputs[0], []
                entering = [n for n in unit.inputs if n not in inner] if unit else []
                before = {n: self.grids[n].rounded for n in entering}
                if not unit or unit.kind is Kind.LAYER:
                    layer = Layer(self.graph, node)
                    rounded = before.get(x, np.asarray)
                    inputs = zip(exact.values(x), map(rounded, lossy.values(x)), strict=True)
                    rows = sampled_rows(layer, inputs, self.halves)
                if unit and unit.kind is Kind.LAYER:
                    weights = self._in_integers(unit, self.grids, rows)
                    layers[unit] = _stored(layer, weights, self.grids[x])
                    constants = [layer.stored(weights.restored(layer, self.grids[x]))]
                    constants.append(Tensor("", FLOAT, weights.bias.shape, weights.bias.tobytes()))
                if unit:
                    after = {y: self.grids[y].rounded for y in unit.outputs}
                    lossy.run(unit.nodes, constants, before, after)
                elif rows:
                    may_saturate = self.policy.target.platform.may_saturate
                    choice, matrices = fit_product(products[node], layer, rows, may_saturate)
                    fit.products[layer.tensor.payload] = choice
                    alpha = node.operation.get("alpha", 1)
                    offset = array_of(choice.offset) * alpha if choice.offset else 0
                    after = {node.outputs[0]: partial(np.add, offset)}
                    lossy.run([node], [layer.stored(matrices)], {}, after)
        return fit._replace(integers=fit.integers._replace(layers=layers))

    def cautious_fit(self, integer: Iterable[Unit]) -> Fit:
        """The nearest codes, on ranges that span all that was seen."""
        grids, units = self._grids(is_cautious=True), [u for u in self.units if u in integer]
        layers = {u: self.layers[u] for u in units if u in self.layers}
        stored = {
            u: _stored(layer, self._in_integers(u, grids), grids[u.inputs[0]])
            for u, layer in layers.items()
        }
        return Fit(IntegerRecipe(units, grids, stored), {})

    def _steps(self, samples: Sequence[Sample]) -> AbstractContextManager[Steps]:
        return stepping(self.graph.draft.model, samples, self.library)

    def _grids(self, is_cautious: bool) -> dict[str, Grid]:
        return choose_grids(
            self.graph, self.units, self.layers, self.families, self.seen, is_cautious
        )

    def _in_integers(
        self, unit: Unit, grids: dict[str, Grid], rows: Sequence[tuple[Array, Array]] = ()
    ) -> IntegerWeights:
        opset = self.graph.draft.model.opsets[""]
        has_one_scale = self.policy.level != CPU and opset < FIRST_WITH_AXIS
        ends = grids[unit.inputs[0]], grids[unit.outputs[0]]
        may_saturate = self.policy.target.platform.may_saturate
        return to_integers(self.layers[unit], ends, may_saturate, has_one_scale, rows)

    def _disturbed(self, unit: Unit) -> Array:
        """The rounded weights, less the error in the mean, for which the bias will make up."""
        layer, x = self.layers[unit], unit.inputs[0]
        exact, mean = layer.matrices(), layer.by_column(self.seen[x].mean)
        error = self._in_integers(unit, self.grids).restored(layer, self.grids[x]) - exact
        energy = np.square(mean).sum(2, keepdims=True) + 1e-30
        along = (error * mean).sum(2, keepdims=True) / energy
        return array_of(layer.stored(exact + error - along * mean))

    def _names(self, choice: Choice) -> list[str]:
        names = (use.node.inputs[use.position] for use in choice.uses if use.graph is self.graph)
        return [x for x in names if self.graph.constant(x) and self.graph.element(x) == FLOAT]

    def _is_product(self, choice: Choice) -> bool:
        (use, *others), forms = choice.uses, (Form.NIBBLES, Form.MULTIPLIED_BYTES)
        is_plain = use.role is Role.PRODUCT and not others and bool(self._names(choice))
        return is_plain and choice.form in forms

    def _float_time(self, others: Sequence[Choice]) -> float:
        """Estimate the time of one run. A product with open rows counts as having a hundred."""
        work = sum(c.uses[0].tensor.element_count * (c.uses[0].rows or 100) for c in others)
        return self.planner.float_time + work * self.policy.target.platform.times.product[0] + 1


def _stored(layer: Layer, weights: IntegerWeights, grid: Grid) -> IntegerLayer:
    exact = layer.matrices().reshape(layer.outputs, -1)
    restored = weights.restored(layer, grid).reshape(layer.outputs, -1)
    codes, loss = layer.stored(weights.codes, INT8), loss_of([(exact, restored)]).rms
    return IntegerLayer(codes, weights.steps.reshape(-1), weights.bias, loss)


def _in_eight_bits(weights: Array) -> Array:
    """Round the weights about as finely as eight bits do, whichever axis has the scales."""
    step = np.float32(weights.std() / 32 + 1e-30)
    return np.asarray(np.rint(weights / step) * step)


def _shown(items: Sequence[T], stage: str) -> Iterator[T]:
    for done, item in enumerate(items):
        report_stage(stage, done / len(items))
        yield item
