"""Put QuantizeLinear and DequantizeLinear nodes around units, for the optimiser to fuse."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import INT32, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.grids import SIGMOID_REACH, TOP, Grid
from ort_convert.passes.calibrating.units import Kind, Unit, is_global_mean
from ort_convert.passes.compressing.applying import quantize
from ort_convert.passes.optimizing.context import Context, Policy
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.rewriting.editor import Editor

FIRST_WITH_AXIS = 13  # Before this opset, standard operators have one scale for all weights.
FEW_CHANNELS = 64
ONE = np.ones(1)


class IntegerLayer(NamedTuple):
    codes: Tensor
    steps: Array  # For each output, what a code times a step of the input adds to it.
    bias: Array
    loss: float  # The relative change of the weights.


class IntegerRecipe(NamedTuple):
    units: Sequence[Unit]
    grids: Mapping[str, Grid]
    layers: Mapping[Unit, IntegerLayer]


def write_integers(graph: Editor, recipe: IntegerRecipe, policy: Policy) -> None:
    """The graph may be a copy of the one whose nodes the units name."""
    context = Context.fresh(policy._replace(providers=(), heeds_build=False), graph)
    inner = {name for unit in recipe.units for name in unit.outputs}
    for unit in recipe.units:
        node = graph.producer(unit.outputs[0])
        assert node
        g = _Writer(graph, node, context)
        g.is_exact = True  # Skip the rounding guard: `--calibrate` is lossy by request.
        grids = [recipe.grids[name] for name in unit.values]
        inputs = [
            g.from_bytes(g.bytes_behind(x) if x in inner else g.entering(x, grid), grid)
            for x, grid in zip(unit.inputs, grids, strict=False)
        ]
        results = g.computed(unit, inputs, grids, recipe.layers.get(unit))
        g.replace(*map(g.leaving, results, grids[len(inputs) :]))
    graph.drop_unused_constants()
    graph.finish()


class _Writer(Rewriter):
    """Between units, each channel stays divided by its `Grid.shares`, until the value leaves."""

    def to_bytes(self, x: str, grid: Grid) -> str:
        return quantize(self, x, *self._parameters(grid))

    def from_bytes(self, x: str, grid: Grid) -> str:
        return quantize(self, x, *self._parameters(grid), op_type="DequantizeLinear")

    def entering(self, x: str, grid: Grid) -> str:
        y = x if grid.is_even else self.Mul(x, self.constant(self._spread(1 / grid.shares, x)))
        return self.to_bytes(y, grid)

    def leaving(self, x: str, grid: Grid) -> str:
        y = self.from_bytes(x, grid)
        return y if grid.is_even else self.Mul(y, self.constant(self._spread(grid.shares, y)))

    def bytes_behind(self, x: str) -> str:
        """The uint8 value from which `leaving` has made an earlier unit's float result."""
        while self.element(x) != UINT8:
            node = self.graph.producer(x)
            assert node
            x = node.inputs[0]
        return x

    def computed(
        self, unit: Unit, inputs: list[str], grids: list[Grid], layer: IntegerLayer | None
    ) -> list[str]:
        node, x, before, after = unit.node, inputs[0], grids[0], grids[-1]
        if layer:
            results = [self.again(node, x, *self._operands(node, layer, before, after))]
        elif unit.kind is Kind.GATE:
            return [self._gate(node, x, before, after)]
        elif unit.kind is Kind.SHIFT:
            shifts = np.divide(unit.shifts, before.shares)
            results = [self.Add(x, self._constant_in_bytes(shifts, before.scale, x))]
        elif unit.gain != 1:
            results = [self.times(x, unit.gain)]
        elif is_global_mean(self.graph, node):
            results = [self.GlobalAveragePool(x)]
            if not node.operation.get("keepdims", 1):
                results = [self.Flatten(self.from_bytes(self.to_bytes(results[0], after), after))]
        else:
            results = self.emit_like(node, *inputs, *node.inputs[len(inputs) :])
        return list(map(self.to_bytes, results, grids[len(inputs) :]))

    def _gate(self, node: Node, x: str, before: Grid, after: Grid) -> str:
        """A hard sigmoid is what saturation does to a range whose bytes are read as 0 to 1."""
        is_hard, get = node.operation.label == "HardSigmoid", node.operation.get
        if self.is_for_cpu and (is_hard or not before.is_even):
            slope, middle = (get("alpha"), get("beta")) if is_hard else (0.5 / SIGMOID_REACH, 0.5)
            grid = Grid(1 / TOP / slope, round(middle * TOP), ONE)
            shares = self._constant_in_bytes(before.shares, 1 / TOP, x)
            clipped = self.to_bytes(self.Mul(x, shares), grid)
            if is_hard:
                return clipped
            x = self.from_bytes(clipped, grid)
        return self.to_bytes(self.again(node, x), after)

    def _operands(self, node: Node, layer: IntegerLayer, before: Grid, after: Grid) -> list[str]:
        scales = (layer.steps / after.shares / before.scale).astype(np.float32)
        is_by_column = node.operation.label != "Conv" and not node.operation.get("transB")
        weights = self._by_output(self.tensor(layer.codes), scales, int(is_by_column))
        if self.is_for_cpu:  # The fusion rounds the bias, which old releases cannot dequantise.
            return [weights, self.constant(layer.bias / after.shares)]
        bias = self.constant(np.rint(layer.bias / layer.steps).clip(-(2**30), 2**30), INT32)
        return [weights, self._by_output(bias, scales * np.float32(before.scale), 0)]

    def _by_output(self, codes: str, scales: Array, axis: int) -> str:
        has_axis = len(scales) > 1 and (self.is_for_cpu or self.opset >= FIRST_WITH_AXIS)
        scales, attributes = (scales, {"axis": axis}) if has_axis else (scales[0], {})
        zeros = self.constant(np.zeros_like(scales), self.element(codes))
        inputs = codes, self.constant(scales), zeros
        return quantize(self, *inputs, op_type="DequantizeLinear", **attributes)

    def _constant_in_bytes(self, numbers: Array, least_scale: float, like: str) -> str:
        low, high = min(numbers.min(), 0), max(numbers.max(), 0)
        scale = least_scale * np.ceil(np.round((high - low) / least_scale / TOP, 4)).clip(1)
        grid = Grid(scale, round(-low / scale), ONE)
        codes = (np.rint(numbers / scale) + grid.zero).clip(0, TOP)
        codes, width = self._spread(codes, like), (self.shape(like) or ())[-1]
        has_few_channels = codes.ndim == 4 and codes.size < FEW_CHANNELS
        if self.is_for_cpu and has_few_channels and isinstance(width, int):
            codes = codes.repeat(width, 3)  # The kernel's loop then spans a row, and not a pixel.
        return self.from_bytes(self.constant(codes, UINT8), grid)

    def _spread(self, numbers: Array, like: str) -> Array:
        if (numbers == numbers[0]).all():
            return np.asarray(numbers[0])
        return numbers.reshape(1, -1, *[1] * (self.rank(like) - 2))

    def _parameters(self, grid: Grid) -> tuple[str, str]:
        return self.constant(grid.scale), self.constant(grid.zero, UINT8)
