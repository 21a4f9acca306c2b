"""Write a node that a kernel rejects or computes wrongly as nodes that mean the same."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.graph.elements import BFLOAT16, BOOL, FLOAT, FLOAT16, INT32
from ort_convert.graph.model import MAX_RANK, Node
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter, NotExpressibleError
from ort_convert.target.faults import faults_of, standard_operators, windows
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.releases import ALL_RELEASES, NEWEST_RELEASE, Releases
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.typed_node import TypedNode, known_types
from ort_convert.target.target import Target

# The float16 casts may run these in float32, where they have no fault and other results.
AFTER_CASTS = ("Clip", "QuantizeLinear")


class Respeller(Emitter):
    """Keeps track of the releases that compute all that it writes."""

    def __init__(self, graph: Editor, node: Node, target: Target, is_cast: bool) -> None:
        super().__init__(graph, node)
        self.target = target
        self.is_cast = is_cast
        self.releases = ALL_RELEASES

    def admit(self, node: Node, schema: Schema, signature: Signature) -> None:
        kernels = self.graph.draft.kernel_releases
        releases = kernels(node.operation, signature)
        if not (self.is_cast or releases & self.target.release):
            releases = kernels(node.operation, signature.widened())
        use = TypedNode(node.operation, node.inputs, self.type_of, self.constant_of, node.outputs)
        self.releases &= releases & _faultless(use)

    def again(self, *inputs: str, **changes: Any) -> list[str]:
        """The node with other attributes, and with these in place of its first inputs."""
        operation, outputs = self.node.operation, self.node.outputs
        attributes = {a.name: a for a in operation.attributes} | changes
        inputs += tuple(self.node.inputs[len(inputs) :])
        return self.emit(operation.label, inputs, attributes, len(outputs))


def _require(condition: object) -> None:
    if not condition:
        raise NotExpressibleError("the node has no short equivalent")


def _conv(g: Respeller, use: TypedNode, *inputs: str) -> list[str]:
    axes = windows.axes_of(use)
    _require(axes and windows.is_dilated_same(use) and not windows.has_open_pads(use))
    return g.again(*inputs, auto_pad=None, pads=[a.before for a in axes] + [a.after for a in axes])


def _conv_integer(g: Respeller, use: TypedNode) -> list[str]:
    """A filter's zero point counts once for each cell of the window."""
    write = partial(_conv, g, use) if windows.is_dilated_same(use) else g.again
    if use.rank(3) != 1 or use.size(3, 0) == 1:
        return write()
    x, weights, input_zero, zeros = use.inputs
    ones = g.Expand(g.like(1, weights), g.Shape(weights))
    (products,), (sums,) = (write(x, filters, input_zero, "") for filters in (weights, ones))
    by_filter = g.reshape(g.cast(zeros, INT32), -1, *[1] * (g.rank(weights) - 2))
    return [g.Sub(products, g.Mul(sums, by_filter))]


def _unpool(g: Respeller, use: TypedNode) -> list[str]:
    x, indices = use.inputs[:2]
    shape = [size for size in g.shape(use.outputs[0]) or [None] if isinstance(size, int)]
    _require(not use.has(2) and len(shape) == use.rank(0))
    zeros = g.Expand(g.like(0, x), g.ints(prod(shape)))
    (y,) = g.emit("ScatterElements", [zeros, g.reshape(indices, -1), g.reshape(x, -1)], {})
    return [g.reshape(y, *shape)]


def _pool(g: Respeller, use: TypedNode) -> list[str]:
    """ceil_mode becomes more padding at the end. Pads that count, or are too wide, become a Pad."""
    (x,), axes, label = use.inputs, windows.axes_of(use), use.operation.label
    # The kernels pad SAME as if there were no dilation, and the file must follow them.
    _require(axes and not windows.has_open_pads(use) and not windows.is_dilated_same(use))
    before, after = [a.before for a in axes], [a.after for a in axes]
    ends, counts = after, use.get("count_include_pad")
    if windows.rounds_up(use):
        _require(all(a.after < a.extent for a in axes))
        ends = [min(a.after + a.stride, a.extent) - 1 for a in axes]
    is_wide = any(max(a.before, end) >= a.width for a, end in zip(axes, ends, strict=True))
    if any(before + after) and (is_wide or counts):
        _require(not any(use.outputs[1:]) and (counts or label != "AveragePool"))
        dtype, pads, value = dtype_of(g.element(x)), [0, 0, *before, 0, 0, *after], 0.0
        if label == "MaxPool":
            value = np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf
        is_old = g.opset < 11
        x = (
            g.Pad(x, pads=pads, value=value)
            if is_old
            else g.Pad(x, g.ints(*pads), g.like(value, x))
        )
        before, ends = [0] * len(axes), [end - pad for end, pad in zip(ends, after, strict=True)]
    return g.again(x, pads=before + ends, auto_pad=None, ceil_mode=None, count_include_pad=None)


def _global_pool(g: Respeller, use: TypedNode) -> list[str]:
    (y,) = g.again(g.reshape(use.inputs[0], 0, 0, -1))
    return [g.with_axes("Unsqueeze", y, range(3, g.rank(use.inputs[0])))]


def _resize(g: Respeller, use: TypedNode) -> list[str]:
    # No release applies the policy to a negative axis, and the file must follow the newest.
    _require(use.get("keep_aspect_ratio_policy") == "stretch")
    rank = g.rank(use.inputs[0])
    return g.again(axes=[axis + rank * (axis < 0) for axis in use.ints("axes")] or None)


def _recurrent(g: Respeller, use: TypedNode) -> list[str]:
    """The batch moves behind the steps in the input, and behind the directions in the states."""
    hidden, is_batchwise = use.get("hidden_size") or use.size(2, -1), use.get("layout")
    _require(isinstance(hidden, int))

    def moved(name: str, *order: int) -> str:
        return g.Transpose(name, perm=[*order]) if name and is_batchwise else name

    inputs = [moved(x, 1, 0, 2) if n in (0, 5, 6) else x for n, x in enumerate(use.inputs)]
    y, *states = g.again(*inputs, layout=None, hidden_size=hidden)
    return [moved(y, 2, 0, 1, 3), *(moved(state, 1, 0, 2) for state in states)]


def _lrn(g: Respeller, use: TypedNode) -> list[str]:
    """The mean of the squares is a pool along the channels. Float16 would overflow in it."""
    x, size = g.cast(use.inputs[0], FLOAT), use.get("size")
    _require(g.element(use.inputs[0]) in (FLOAT, FLOAT16) and size > 0)
    squares = g.with_axes("Unsqueeze", g.reshape(g.Mul(x, x), 0, 0, -1), [1])
    padded = g.pad(squares, [0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
    mean = g.Reshape(g.AveragePool(padded, kernel_shape=[size, 1]), g.Shape(x))
    base = g.Add(g.times(mean, use.get("alpha")), g.constant(use.get("bias")))
    (divisor,) = g.emit("Pow", [base, g.constant(use.get("beta"))], {})
    return [g.cast(g.Div(x, divisor), g.element(use.inputs[0]))]


def _norm(g: Respeller, use: TypedNode) -> list[str]:
    """A gain or a bias gets the shape of the normalised axes."""
    x, *operands = use.inputs
    sizes = standard_operators.normalised(use)
    fixed = [size for size in sizes if isinstance(size, int)]
    shape = g.ints(*fixed) if len(fixed) == len(sizes) else g.slice(g.Shape(x), 0, use.get("axis"))
    for n, name in enumerate(operands):
        if standard_operators.misfits(use, n + 1):
            operands[n] = g.Reshape(name, shape)
        elif standard_operators.broadcasts(use, n + 1):
            count = len(sizes) if len(sizes) < MAX_RANK else 1
            _require({*(use.shape(n + 1) or ())[:-count]} <= {1})
            operands[n] = g.Expand(name, shape)
    return g.again(x, *operands)


def _attention(g: Respeller, use: TypedNode) -> list[str]:
    """The mask gets a row for each query. From opset 24, it hides the keys that it lacks."""
    lacking, broadcasts = (
        standard_operators.mask_lacks(use),
        standard_operators.broadcasts_mask(use),
    )
    _require(lacking or broadcasts)
    mask = use.inputs[3]
    if lacking:
        _require(lacking > 0 and use.operation.since_version >= 24 and use.size(3, -1) != 1)
        hidden = g.like(False if g.element(mask) == BOOL else -np.inf, mask)
        mask = g.Pad(mask, g.ints(0, lacking), hidden, g.ints(-1))
    if broadcasts:
        rows = g.Shape(use.inputs[0], start=-2, end=-1)
        mask = g.Expand(mask, g.Concat(rows, g.ints(1), axis=0))
    return g.again(*use.inputs[:3], mask)


def _clip(g: Respeller, use: TypedNode) -> list[str]:
    """The kernel takes an absent bound for the largest finite number."""
    x, low, high, *_ = (*use.inputs, "", "")
    largest = np.finfo(np.float16).max
    return g.again(x, low or g.like(-largest, x), high or g.like(largest, x))


def _quantize(g: Respeller, use: TypedNode) -> list[str]:
    _require({use.element(0), use.element(1)} <= {FLOAT, FLOAT16})
    return g.again(*(g.cast(name, FLOAT) for name in use.inputs[:2]))


def _scatter(g: Respeller, use: TypedNode) -> list[str]:
    data, indices, updates = use.inputs
    _require(g.element(data) in (FLOAT16, BFLOAT16, BOOL))
    (y,) = g.again(g.cast(data, FLOAT), indices, g.cast(updates, FLOAT))
    return [g.cast(y, g.element(data))]


_WRITERS: dict[str, Callable[[Respeller, TypedNode], Sequence[str]]] = {
    windows.CONVS: _conv,
    windows.POOLS: _pool,
    windows.GLOBAL_POOLS: _global_pool,
    standard_operators.NORMS: _norm,
    standard_operators.RECURRENT: _recurrent,
    "Attention": _attention,
    "Cast": lambda g, _: g.again(saturate=None),
    "Clip": _clip,
    "ConvInteger": _conv_integer,
    "LRN": _lrn,
    "MaxUnpool": _unpool,
    "QuantizeLinear": _quantize,
    "Resize": _resize,
    "ScatterElements ScatterND": _scatter,
}
RESPELLINGS = {label: write for labels, write in _WRITERS.items() for label in labels.split()}


def respell(draft: Draft, target: Target, is_cast: bool) -> None:
    """Respell each node that the targeted release or a later one has a fault for.

    The optimised levels do it for the earlier releases too, unless the file has a narrower use.
    """
    wanted = target.release.and_later()
    is_narrow = target.is_named or target.build or target.provider or target.allow_unsupported
    if target.repacks and not is_narrow:
        wanted = ALL_RELEASES
    labels = RESPELLINGS.keys() - (() if is_cast else AFTER_CASTS)
    suspects: dict[Node, Releases] = {}
    for graph in all_graphs(draft.model.graph):
        type_of, constants = known_types(graph).get, {t.name: t for t in graph.initializers}
        for node in (node for node in graph.nodes if node.operation.label in labels):
            use = TypedNode(node.operation, node.inputs, type_of, constants.get, node.outputs)
            # Every release sizes the results of a subgraph by the older meaning of ceil_mode.
            is_missized = use.get("ceil_mode") and graph is not draft.model.graph
            if faulty := (ALL_RELEASES if is_missized else wanted) - _faultless(use):
                suspects[node] = faulty
    if not suspects:
        return
    root = Editor(draft)
    for editor in root.walk():
        type_of = known_types(editor.graph).get
        for node in filter(suspects.__contains__, editor.nodes()):
            g = Respeller(editor, node, target, is_cast)
            use = TypedNode(node.operation, node.inputs, type_of, outputs=node.outputs)
            with suppress(NotExpressibleError), draft.shapes.conditionally():
                results = RESPELLINGS[node.operation.label](g, use)
                if g.releases & target.release and g.releases & suspects[node]:
                    g.replace(*results)
    root.finish()


def _faultless(use: TypedNode) -> Releases:
    """Leaves out the faults of some processors, and those of old releases on some inputs."""
    releases = ALL_RELEASES
    for fault in faults_of(use):
        if not fault.is_on_arm and (fault.is_certain or fault.releases & NEWEST_RELEASE):
            releases -= fault.releases
    return releases
