"""What patterns build with. It shares, returns and captures their intermediates at random."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ort_convert.running.session import installed_release
from ort_convert.target.operators.catalogue import newest_opset
from ort_convert.target.operators.releases import NEWEST_RELEASE, parse_release

T = TypeVar("T")
Array = NDArray[Any]
Shape = tuple[int | str, ...]  # Equal symbols are equal sizes.
BOOL, FLOAT, FLOAT16 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.FLOAT16
INT32, INT64 = TensorProto.INT32, TensorProto.INT64
RELEASE = parse_release(found) if (found := installed_release()) else NEWEST_RELEASE
OPSETS = range(9, min(newest_opset("", RELEASE), onnx.defs.onnx_opset_version()) + 1)
SYMBOLS = ("N", "T")
ROUNDINGS: dict[int, float] = {FLOAT: 8 * 2.0**-23, FLOAT16: 2 * 2.0**-10}  # Of noise, per result.


class Value(NamedTuple):
    name: str
    shape: Shape


class Drawn(NamedTuple):
    model: onnx.ModelProto
    feeds: list[dict[str, Array]]
    level: str
    element: int
    names_release: bool


Pattern = Callable[["Builder"], Value]
PATTERNS: list[Pattern] = []


def pattern(weight: int = 1) -> Callable[[Pattern], Pattern]:
    """List a function that adds nodes, and returns a value of the graph's float type."""

    def register(function: Pattern) -> Pattern:
        PATTERNS.extend([function] * weight)
        return function

    return register


class Builder:
    def __init__(self, seed: int, noise: int) -> None:
        self.random = np.random.default_rng(seed)
        self.noise = np.random.default_rng(noise) if noise else None
        self.opset = self.pick(*OPSETS)
        self.ir_version = 3 if self.opset == 9 and self.chance(0.5) else 10
        self.element = FLOAT16 if self.chance(0.25) else FLOAT
        self.exposure = self.pick(0, 0, 0.05, 0.15)
        self.main = self.graph = onnx.GraphProto(name="drawn")
        self.pool: list[Value] = []
        self.inputs: dict[str, tuple[Shape, int]] = {}
        self.moments: dict[str, tuple[float, float]] = {}  # An input's mean and spread, if unusual.
        self._numbers = count()

    # ---- Chance ----

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def pick(self, *choices: T) -> T:
        return choices[int(self.random.random() * len(choices))]

    def mostly(self, usual: T, *near_misses: T) -> T:
        return self.pick(*near_misses) if self.chance(0.12) else usual

    def order(self, length: int) -> list[int]:
        return [int(index) for index in self.random.permutation(length)]

    # ---- Values ----

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def input(self, shape: Shape, element: int = 0) -> str:
        name, element = self.name(), element or self.element
        self.inputs[name] = shape, element
        self.main.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def value(self, *ranks: int, fixed: Sequence[int] = ()) -> Value:
        """A recent value of such a rank whose `fixed` axes are numbers, or else a new input."""
        ranks = ranks or (1, 2, 3, 3, 4, 4)
        for found in reversed(self.pool):
            fits = len(found.shape) in ranks and all(isinstance(found.shape[a], int) for a in fixed)
            if fits and self.chance(0.85):
                return found
        rank = self.pick(*ranks)
        shape = tuple(
            self.pick(*SYMBOLS)
            if axis not in fixed and axis - rank not in fixed and self.chance(0.35)
            else self.pick(1, 2, 3, 4, 4, 6)
            for axis in range(rank)
        )
        self.pool.append(Value(self.input(shape), shape))
        return self.pool[-1]

    def constant(self, values: Any, element: int = 0) -> str:
        name, element = self.name(), element or self.element
        array = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(element))
        tensor = numpy_helper.from_array(array, name)
        if self.chance(0.1) or (self.ir_version < 4 and self.graph is not self.main):
            self.graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
            return name
        home = self.pick(self.graph, self.main)
        home.initializer.append(tensor)
        can_override = home is self.main and element == self.element and array.ndim > 0
        if self.ir_version < 4 or (can_override and self.chance(self.exposure / 2)):
            home.input.append(helper.make_tensor_value_info(name, element, array.shape))
            if self.ir_version >= 4:
                self.inputs[name] = array.shape, element
        return name

    def ints(self, *values: int) -> str:
        return self.constant(values, INT64)

    def weights(self, *shape: int | str) -> str:
        """Away from 0, so that they can divide."""
        dims = [int(size) for size in shape]
        sizes = self.random.uniform(0.3, 1.2, dims)
        return self.constant(np.where(self.random.random(dims) < 0.4, -sizes, sizes))

    def number(self, value: float, x: Value) -> str:
        """One number, in a rank that does not raise that of x."""
        return self.constant(
            np.full([1] * self.mostly(0, min(1, len(x.shape)), len(x.shape)), value)
        )

    # ---- Nodes ----

    def node(self, op_type: str, inputs: Sequence[str], results: int, **given: Any) -> list[str]:
        outputs = [self.name() for _ in range(results)]
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, **given))
        return outputs

    def op(self, op_type: str, *inputs: str, element: int = 0, **attributes: Any) -> str:
        """`element` is that of the result, if it is not the graph's float type."""
        if op_type in ("Add", "Mul") and self.chance(0.5):
            inputs = inputs[::-1]
        (name,) = self.node(op_type, inputs, 1, **attributes)
        element = element or self.element
        if self.noise and element in ROUNDINGS:
            name = self._disturbed(name, element, self.noise.uniform(1e3, 1e4))
        if self.graph is self.main and self.chance(self.exposure):
            self._expose(name, element)
        return name

    def with_axes(self, op_type: str, x: str, axes: Sequence[int], **attributes: Any) -> str:
        if self.opset < (18 if op_type == "ReduceMean" else 13):
            return self.op(op_type, x, axes=axes, **attributes)
        return self.op(op_type, x, self.ints(*axes), **attributes)

    def slice(self, x: str, axis: int, start: int, end: int, element: int = 0) -> str:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis], element=element)
        return self.op("Slice", x, *map(self.ints, (start, end, axis)), element=element)

    def clip(self, x: str, low: float, high: float) -> str:
        if self.opset < 11:
            return self.op("Clip", x, min=float(low), max=float(high))
        return self.op("Clip", x, self.constant(low), self.constant(high))

    def output(self, name: str, element: int = 0, shape: Shape | None = None) -> None:
        self.graph.output.append(
            helper.make_tensor_value_info(name, element or self.element, shape)
        )

    @contextmanager
    def subgraph(self) -> Iterator[onnx.GraphProto]:
        outer, pool = self.graph, self.pool
        self.graph, self.pool = onnx.GraphProto(name="inner"), list(pool)
        yield self.graph
        self.graph, self.pool = outer, pool

    def grow(self, patterns: int) -> Value:
        for _ in range(patterns):
            self.pool.append(self.pick(*PATTERNS)(self))
        return self.pool[-1]

    def _expose(self, name: str, element: int) -> None:
        way = self.pick("returned", "returned", "read", "captured")
        if way == "read":
            (name,) = self.node("Identity", [name], 1)
        elif way == "captured":
            branches = {}
            for branch in ("then_branch", "else_branch"):
                with self.subgraph() as branches[branch]:
                    self.output(self.node("Identity", [name], 1)[0], element)
            (name,) = self.node("If", [self.input((), BOOL)], 1, **branches)
        self.output(name, element)

    def _disturbed(self, name: str, element: int, frequency: float) -> str:
        """Each element off by a few roundings. It draws nothing, so the graph stays the same."""

        def add(op_type: str, *inputs: str, **attributes: Any) -> str:
            return self.node(op_type, inputs, 1, **attributes)[0]

        def number(value: float) -> str:
            return add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

        numbers, self._numbers = self._numbers, count(-100 * int(name[1:]) - 100)
        wide = add("Cast", name, to=FLOAT)
        wave = add(
            "Mul", add("Sin", add("Mul", wide, number(frequency))), number(ROUNDINGS[element])
        )
        name = add("Cast", add("Add", wide, add("Mul", wide, wave)), to=element)
        self._numbers = numbers
        return name

    def feed(self, sizes: Sequence[int]) -> dict[str, Array]:
        known, feed = dict(zip(SYMBOLS, sizes, strict=True)), {}
        for name, (shape, element) in self.inputs.items():
            dims = [size if isinstance(size, int) else known[size] for size in shape]
            mean, spread = self.moments.get(name, (0, 1.5))
            values = self.random.standard_normal(dims) * spread + mean
            dtype = helper.tensor_dtype_to_np_dtype(element)
            feed[name] = np.asarray(values > 0 if element == BOOL else values, dtype)
        return feed


def draw(seed: int, noise: int = 0) -> Drawn:
    """Another `noise` than 0 gives the same graph with rounding errors added to every result."""
    b = Builder(seed, noise)
    b.grow(b.pick(1, 2, 2, 2))
    read = {name for node in b.main.node for name in node.input}
    returned = {output.name for output in b.main.output}
    for name in dict.fromkeys(value.name for value in b.pool):
        if name not in read and name not in returned:
            b.output(name)
    imports = [helper.make_opsetid("", b.opset)]
    model = helper.make_model(b.main, opset_imports=imports, ir_version=b.ir_version)
    sizes = [(3, 5), b.pick((1, 1), (1, 4), (2, 1), (4, 4)), b.pick((0, 3), (2, 0), (0, 0))]
    feeds, level = list(map(b.feed, sizes)), b.pick("cpu", "cpu", "standard")
    return Drawn(model, feeds, level, b.element, names_release=b.chance(0.6))
