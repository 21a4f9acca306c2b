"""If, Loop and Scan around other patterns, which read the values outside."""

from onnx import helper

from scripts.check.drawing.activations import activated, scaled
from scripts.check.drawing.builder import BOOL, INT32, INT64, Builder, Value, pattern
from scripts.check.drawing.layout import size_of


def _condition(b: Builder, x: Value) -> str:
    way = b.pick("constant", "size", "input")
    if way == "size":
        size = b.op("Cast", size_of(b, x, 0), to=INT32, element=INT32)
        return b.op("Equal", size, b.constant(b.pick(1, 4), INT32), element=BOOL)
    return b.constant(b.chance(0.5), BOOL) if way == "constant" else b.input((), BOOL)


def _own(b: Builder, name: str) -> str:
    """A subgraph returns only what its nodes make."""
    is_made = any(name in node.output for node in b.graph.node)
    return name if is_made and b.chance(0.7) else b.op("Identity", name)


def _changed(b: Builder, x: Value) -> str:
    return _own(b, activated(b, scaled(b, x, -1)).name)


def _return_more(b: Builder, name: str) -> None:
    """Further results of a node, which are outputs where they can be."""
    if b.graph is b.main:
        b.output(name)


@pattern(2)
def branches(b: Builder) -> Value:
    x, graphs = b.value(), {}
    condition = _condition(b, x)
    for branch in ("then_branch", "else_branch"):
        with b.subgraph() as graphs[branch]:
            b.output(_changed(b, x))
            is_free = b.opset >= 11 and b.chance(0.7)  # Before, both branches have the same shapes.
            other = b.grow(1).name if is_free else b.op("Neg", b.weights(2))
            b.output(b.op("Identity", other) if other == b.graph.output[0].name else _own(b, other))
    first, second = b.node("If", [condition], 2, **graphs)
    _return_more(b, second)
    return Value(first, x.shape)


@pattern()
def loop(b: Builder) -> Value:
    x, is_scan = b.value(), b.chance(0.3)
    is_scan = is_scan and all(isinstance(size, int) for size in x.shape)
    with b.subgraph() as body:
        step, going, state = b.name(), b.name(), Value(b.name(), x.shape)
        declared = x.shape if is_scan or b.chance(0.7) else None
        carried = (state.name, b.element, declared)
        inputs = (
            [carried, (step, b.element, ())]
            if is_scan
            else [(step, INT64, ()), (going, BOOL, ()), carried]
        )
        body.input.extend(helper.make_tensor_value_info(*given) for given in inputs)
        if not is_scan:
            b.output(b.op("Identity", going, element=BOOL), BOOL, ())
            step = b.op("Cast", step, to=b.element)
        b.pool.append(state)
        b.output(b.op("Tanh", b.op("Add", _changed(b, state), step)), shape=declared)
        if is_scan or b.chance(0.4):
            b.output(b.op("Neg", b.pick(step, "") or b.weights()), shape=())
        else:
            b.output(_own(b, b.grow(1).name))
    if is_scan:
        last, each = b.node("Scan", [x.name, b.weights(3)], 2, body=body, num_scan_inputs=1)
    else:
        given = [b.constant(b.pick(1, 2, 3), INT64), b.constant(True, BOOL), x.name]
        last, each = b.node("Loop", given, 2, body=body)
    _return_more(b, each)
    return Value(last, x.shape)
