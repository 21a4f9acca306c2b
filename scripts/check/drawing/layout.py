"""Data movement, shape arithmetic, constants to fold, and nodes that change nothing."""

from itertools import pairwise
from math import prod

from scripts.check.drawing.activations import operand
from scripts.check.drawing.builder import (
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    SYMBOLS,
    Builder,
    Shape,
    Value,
    pattern,
)

END = 2**63 - 1


def size_of(b: Builder, x: Value, axis: int) -> str:
    """As a list of one number, by one of the ways that exporters have."""
    shape, way = b.op("Shape", x.name, element=INT64), b.pick("gather", "slice", "cast")
    if way == "gather":
        size = b.op("Gather", shape, b.constant(axis, INT64), element=INT64)
        return b.with_axes("Unsqueeze", size, [0], element=INT64)
    if way == "cast":
        shape = b.op("Cast", b.op("Cast", shape, to=INT32, element=INT32), to=INT64, element=INT64)
    return b.slice(shape, 0, axis, axis + 1, INT64)


def _merged(b: Builder, sizes: Shape) -> int | str:
    return prod(map(int, sizes)) if all(isinstance(n, int) for n in sizes) else b.name()


def _reshape(b: Builder, x: Value) -> Value:
    """Merge two axes, or put in one of size 1. The target is computed in part."""
    rank, sizes = len(x.shape), list(x.shape)
    entries = [
        b.ints(size) if isinstance(size, int) and b.chance(0.6) else size_of(b, x, axis)
        for axis, size in enumerate(sizes)
    ]
    at = b.pick(*range(rank))
    if at and b.chance(0.3):
        entries[0] = b.ints(0)
    if at + 1 < rank and (rank > 3 or b.chance(0.7)):
        both = b.ints(-1) if b.chance(0.5) else b.op("Mul", *entries[at : at + 2], element=INT64)
        entries[at : at + 2], sizes[at : at + 2] = [both], [_merged(b, x.shape[at : at + 2])]
    elif rank < 4:
        entries.insert(at, b.ints(1))
        sizes.insert(at, 1)
    target = b.op("Concat", *entries, axis=0, element=INT64)
    allowzero = 1 if b.opset >= 14 and b.chance(0.1) else None
    return Value(b.op("Reshape", x.name, target, allowzero=allowzero), tuple(sizes))


def _transpose(b: Builder, x: Value, order: list[int] | None = None) -> Value:
    order = order or b.order(len(x.shape))
    is_default = order == sorted(order, reverse=True) and b.chance(0.5)
    name = b.op("Transpose", x.name, perm=None if is_default else order)
    return Value(name, tuple(x.shape[axis] for axis in order))


def _squeeze(b: Builder, x: Value) -> Value:
    at, shape = b.pick(*range(len(x.shape))), x.shape
    if shape[at] == 1 and len(shape) > 1:
        return Value(b.with_axes("Squeeze", x.name, [at]), shape[:at] + shape[at + 1 :])
    if len(shape) < 4:
        return Value(b.with_axes("Unsqueeze", x.name, [at]), (*shape[:at], 1, *shape[at:]))
    return Value(b.op("Flatten", x.name, axis=at), (_merged(b, shape[:at]), _merged(b, shape[at:])))


def _slice(b: Builder, x: Value) -> Value:
    axis = b.pick(*range(len(x.shape)))
    whole = [(0, END, 1), (0, 6, 1), (-6, END, 1), (1, END, 1), (0, -1, 1)]
    start, end, step = b.pick(*whole, (-1, -END, -1), (END, -END, -1), (0, END, 2))
    if step < 0 and not isinstance(x.shape[axis], int) and x.shape[axis] not in SYMBOLS:
        start, end, step = (
            0,
            END,
            1,
        )  # The runtime aborts where it reverses an axis of fixed size 0.
    if b.opset < 10 or (step == 1 and b.chance(0.5)):
        name = b.slice(x.name, axis, *((start, end) if step > 0 else (0, END)))
    else:
        last = size_of(b, x, axis) if end == END and b.chance(0.4) else b.ints(end)
        name = b.op("Slice", x.name, b.ints(start), last, b.ints(axis), b.ints(step))
    return Value(name, (*x.shape[:axis], b.name(), *x.shape[axis + 1 :]))


def _idle(b: Builder, x: Value) -> Value:
    way = b.pick("Identity", "Dropout", "Sum", "Concat", "Cast", "Expand", "Tile", "Add", "Pow")
    given = {
        "Expand": lambda: b.op("Shape", x.name, element=INT64) if b.chance(0.5) else b.ints(1),
        "Tile": lambda: b.ints(*[1] * len(x.shape)),
        "Add": lambda: b.number(0, x),
        "Pow": lambda: b.number(1, x),
    }
    if way == "Cast":
        between = b.pick(FLOAT, FLOAT if b.element == FLOAT16 else b.element)
        name = b.op("Cast", b.op("Cast", x.name, to=between, element=between), to=b.element)
    else:
        inputs = [given[way]()] if way in given else []
        name = b.op(way, x.name, *inputs, axis=0 if way == "Concat" else None)
    return Value(name, x.shape)


@pattern(5)
def movement(b: Builder) -> Value:
    x = b.value()
    for _ in range(b.pick(1, 2, 3)):
        x = b.pick(_reshape, _reshape, _transpose, _transpose, _squeeze, _slice, _idle, _idle)(b, x)
    return x


@pattern(2)
def between_transposes(b: Builder) -> Value:
    source = b.value(2, 3, 4)
    order = b.order(len(source.shape))
    x = _transpose(b, source, order)
    names = [x.name]
    for _ in range(b.pick(1, 2, 3)):
        op_type = b.pick(
            "Relu", "Tanh", "Add", "Mul", "Sub", "Max", "PRelu", b.mostly("Abs", "Softmax")
        )
        inputs = [names[-1]]
        if op_type in ("Add", "Mul", "Sub", "Max", "PRelu"):
            inputs.append(b.pick(*names) if b.chance(0.4) else operand(b, x, b.pick(0, 1, -1)))
        names.append(b.op(op_type, *inputs))
    back = [order.index(axis) for axis in range(len(order))]
    return _transpose(b, Value(names[-1], x.shape), b.mostly(back, order))


@pattern()
def slices(b: Builder) -> Value:
    axis = b.pick(0, -1)
    x = b.value(fixed=[axis])
    size, at = int(x.shape[axis]), axis % len(x.shape)
    cuts = [0, *(cut for cut in range(1, min(size, 6)) if b.chance(0.5)), b.pick(size, END)]
    spans = [(b.mostly(start, start - size, 0), end) for start, end in pairwise(cuts)]
    given = at if b.opset < 11 else axis
    parts = [b.op("Tanh", b.slice(x.name, given, *spans[n])) for n in b.order(len(spans))]
    return Value(b.op("Concat", *parts, axis=at), (*x.shape[:at], b.name(), *x.shape[at + 1 :]))


@pattern()
def repeats(b: Builder) -> Value:
    x, op_type = b.value(), b.pick("Elu", "LeakyRelu", "Mul")
    factors = [b.mostly(0.5, 0.25) for _ in "ab"]
    if op_type == "Mul":
        parts = [b.op("Mul", x.name, b.constant(factor)) for factor in factors]
    else:
        parts = [b.op(op_type, x.name, alpha=factor) for factor in factors]
    return Value(b.op("Add", *parts), x.shape)


@pattern()
def computed_constant(b: Builder) -> Value:
    x = b.value(fixed=[-1])
    name = b.weights(x.shape[-1])
    if b.chance(0.3):
        name = b.op("Expand", b.weights(1), size_of(b, x, len(x.shape) - 1))
    for _ in range(b.pick(1, 2)):
        op_type = b.pick("Neg", "Sigmoid", "Abs", "Tanh", "Mul", "Div", "Sub", "Max")
        is_binary = op_type in ("Mul", "Div", "Sub", "Max")
        name = b.op(op_type, name, *([b.weights(b.pick(1, x.shape[-1]))] if is_binary else []))
    if b.chance(0.2):
        return Value(name, x.shape[-1:])
    return Value(b.op(b.pick("Add", "Mul"), x.name, name), x.shape)
