"""Sizes that the standard or the model states and the kernel does not keep to, put to use."""

from onnx import helper

from scripts.check.drawing.builder import INT64, Builder, Shape, Value, pattern


def _divided_by_rows(b: Builder, name: str) -> str:
    """The mean over the first axis, which goes wrong if that axis's size is folded wrongly."""
    total = b.with_axes("ReduceSum", name, [0], keepdims=0)
    rows = b.op("Gather", b.op("Shape", name, element=INT64), b.constant(0, INT64), element=INT64)
    return b.op("Div", total, b.op("Cast", rows, to=b.element))


@pattern()
def sequence_item(b: Builder) -> Value:
    x = b.value(3, 4, fixed=[0, 1])
    if b.opset < 11:
        return x
    keeps_axis, is_split_given = b.chance(0.5), b.chance(0.7)
    given = [x.name, *[b.constant(1, INT64)] * is_split_given]
    (items,) = b.node("SplitToSequence", given, 1, axis=0, keepdims=int(keeps_axis))
    item = b.op("SequenceAt", items, b.constant(b.pick(0, -1), INT64))
    return Value(_divided_by_rows(b, item), x.shape[1 if keeps_axis else 2 :])


@pattern()
def stale_scan(b: Builder) -> Value:
    width = b.pick(2, 4)
    x = b.input((b.pick(2, 3), "N", width))
    with b.subgraph() as body:
        state, each = b.name(), b.name()
        declared: dict[str, Shape] = {state: (width,), each: (b.pick(1, 3), width)}
        body.input.extend(
            helper.make_tensor_value_info(name, b.element, shape)
            for name, shape in declared.items()
        )
        b.output(b.op("Add", state, _divided_by_rows(b, each)), shape=(width,))
    (last,) = b.node("Scan", [b.weights(width), x], 1, body=body, num_scan_inputs=1)
    return Value(last, (width,))
