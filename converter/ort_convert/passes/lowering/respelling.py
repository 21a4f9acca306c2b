"""Write a node that a kernel rejects or computes wrongly as nodes that mean the same."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import BFLOAT16, BOOL, FLOAT, FLOAT16, INT32
from ort_convert.graph.model import MAX_RANK, Node
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter, NotExpressibleError
from ort_convert.target.faults import faults_of, windows
from ort_convert.target.faults import standard_operators as standard
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.releases import ALL_RELEASES, NEWEST_RELEASE, Releases
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.typed_node import TypedNode, fixed_sizes, known_types
from ort_convert.target.operators.windows import is_dilated_same
from ort_convert.target.target import Target

# These operators wait for the float16 casts, which may run them in float32, without the fault.
AFTER_CASTS = ("Clip", "QuantizeLinear")


class Respeller(Emitter):
    """An emitter that keeps track of the releases that compute all of its nodes rightly."""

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
        typed = TypedNode.of(
            node.operation, node.inputs, self.type_of, self.constant_of, node.outputs
        )
        self.releases &= releases & _faultless(typed)

    def again(self, *inputs: str, **changes: Any) -> list[str]:
        """Write the node again, with these attributes changed and these as its first inputs."""
        operation, outputs = self.node.operation, self.node.outputs
        attributes = {a.name: a for a in operation.attributes} | changes
        inputs += tuple(self.node.inputs[len(inputs) :])
        return self.emit(operation.label, inputs, attributes, len(outputs))


def _require(condition: object) -> None:
    if not condition:
        raise NotExpressibleError("the node has no short equivalent")


def _conv(g: Respeller, typed: TypedNode, *inputs: str) -> list[str]:
    axes = windows.axes_of(typed)
    _require(axes and is_dilated_same(typed) and not windows.has_open_pads(typed))
    return g.again(*inputs, auto_pad=None, pads=[a.before for a in axes] + [a.after for a in axes])


def _conv_integer(g: Respeller, typed: TypedNode) -> list[str]:
    """A filter's zero point counts once for each cell of the window."""
    write = partial(_conv, g, typed) if is_dilated_same(typed) else g.again
    if typed.rank(3) != 1 or typed.size(3, 0) == 1:
        return write()
    x, weights, input_zero, zeros = g.node.inputs
    ones = g.Expand(g.like(1, weights), g.Shape(weights))
    (products,), (sums,) = (write(x, filters, input_zero, "") for filters in (weights, ones))
    by_filter = g.reshape(g.cast(zeros, INT32), -1, *[1] * (g.rank(weights) - 2))
    return [g.Sub(products, g.Mul(sums, by_filter))]


def _unpool(g: Respeller, typed: TypedNode) -> list[str]:
    x, indices = g.node.inputs[:2]
    shape = fixed_sizes(g.shape(typed.outputs[0])) or []
    _require(not typed.has(2) and len(shape) == typed.rank(0))
    zeros = g.Expand(g.like(0, x), g.ints(prod(shape)))
    (y,) = g.emit("ScatterElements", [zeros, g.reshape(indices, -1), g.reshape(x, -1)], {})
    return [g.reshape(y, *shape)]


def _pool(g: Respeller, typed: TypedNode) -> list[str]:
    """ceil_mode becomes more padding at the end. Pads that count, or are too wide, become a Pad."""
    (x,), axes, label = g.node.inputs, windows.axes_of(typed), typed.operation.label
    # The kernels pad SAME as if there were no dilation, and the file must follow them.
    _require(axes and not windows.has_open_pads(typed) and not is_dilated_same(typed))
    before, after = [a.before for a in axes], [a.after for a in axes]
    ends, counts = after, typed.get("count_include_pad")
    if windows.rounds_up(typed):
        _require(all(a.after < a.extent for a in axes))
        ends = [a.after_without_ceil_mode for a in axes]
    is_wide = any(max(a.before, end) >= a.width for a, end in zip(axes, ends, strict=True))
    if any(before + after) and (is_wide or counts):
        _require(not any(typed.outputs[1:]) and (counts or label != "AveragePool"))
        dtype, pads, value = dtype_of(g.element(x)), [0, 0, *before, 0, 0, *after], 0.0
        if label == "MaxPool":
            value = np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf
        if g.opset < 11:
            x = g.Pad(x, pads=pads, value=value)
        else:
            x = g.Pad(x, g.ints(*pads), g.like(value, x))
        before, ends = [0] * len(axes), [end - pad for end, pad in zip(ends, after, strict=True)]
    return g.again(x, pads=before + ends, auto_pad=None, ceil_mode=None, count_include_pad=None)


def _global_pool(g: Respeller, typed: TypedNode) -> list[str]:
    (y,) = g.again(g.reshape(g.node.inputs[0], 0, 0, -1))
    return [g.with_axes("Unsqueeze", y, range(3, g.rank(g.node.inputs[0])))]


def _resize(g: Respeller, typed: TypedNode) -> list[str]:
    # No release applies the policy to a negative axis, and the file must follow the newest.
    _require(typed.get("keep_aspect_ratio_policy") == "stretch")
    rank = g.rank(g.node.inputs[0])
    return g.again(axes=[axis + rank * (axis < 0) for axis in typed.ints("axes")] or None)


def _recurrent(g: Respeller, typed: TypedNode) -> list[str]:
    """The batch moves behind the steps in the input, and behind the directions in the states."""
    hidden, is_batchwise = typed.get("hidden_size") or typed.size(2, -1), typed.get("layout")
    _require(isinstance(hidden, int))

    def moved(name: str, *order: int) -> str:
        return g.Transpose(name, perm=[*order]) if name and is_batchwise else name

    inputs = [moved(x, 1, 0, 2) if n in (0, 5, 6) else x for n, x in enumerate(g.node.inputs)]
    y, *states = g.again(*inputs, layout=None, hidden_size=hidden)
    return [moved(y, 2, 0, 1, 3), *(moved(state, 1, 0, 2) for state in states)]


def _lrn(g: Respeller, typed: TypedNode) -> list[str]:
    """The mean of the squares is a pool along the channels. Float16 would overflow in it."""
    x, size = g.cast(g.node.inputs[0], FLOAT), typed.get("size")
    _require(g.element(g.node.inputs[0]) in (FLOAT, FLOAT16) and size > 0)
    squares = g.with_axes("Unsqueeze", g.reshape(g.Mul(x, x), 0, 0, -1), [1])
    padded = g.pad(squares, [0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
    mean = g.Reshape(g.AveragePool(padded, kernel_shape=[size, 1]), g.Shape(x))
    base = g.Add(g.times(mean, typed.get("alpha")), g.constant(typed.get("bias")))
    (divisor,) = g.emit("Pow", [base, g.constant(typed.get("beta"))], {})
    return [g.cast(g.Div(x, divisor), g.element(g.node.inputs[0]))]


def _norm(g: Respeller, typed: TypedNode) -> list[str]:
    """A gain or a bias gets the shape of the normalised axes."""
    x, *operands = g.node.inputs
    sizes = standard.normalised(typed)
    fixed = fixed_sizes(sizes)
    shape = g.slice(g.Shape(x), 0, typed.get("axis")) if fixed is None else g.ints(*fixed)
    for n, name in enumerate(operands):
        if standard.misfits(typed, n + 1):
            operands[n] = g.Reshape(name, shape)
        elif standard.broadcasts(typed, n + 1):
            count = len(sizes) if len(sizes) < MAX_RANK else 1
            _require({*(typed.shape(n + 1) or ())[:-count]} <= {1})
            operands[n] = g.Expand(name, shape)
    return g.again(x, *operands)


def _attention(g: Respeller, typed: TypedNode) -> list[str]:
    """The mask gets a row for each query. From opset 24, it hides the keys that it lacks."""
    lacking, broadcasts = standard.mask_lacks(typed), standard.broadcasts_mask(typed)
    _require(lacking or broadcasts)
    mask = g.node.inputs[3]
    if lacking:
        _require(lacking > 0 and typed.operation.since_version >= 24 and typed.size(3, -1) != 1)
        hidden = g.like(False if g.element(mask) == BOOL else -np.inf, mask)
        mask = g.Pad(mask, g.ints(0, lacking), hidden, g.ints(-1))
    if broadcasts:
        rows = g.Shape(g.node.inputs[0], start=-2, end=-1)
        mask = g.Expand(mask, g.Concat(rows, g.ints(1), axis=0))
    return g.again(*g.node.inputs[:3], mask)


def _clip(g: Respeller, typed: TypedNode) -> list[str]:
    """The kernel takes an absent bound for the largest finite number."""
    x, low, high, *_ = (*g.node.inputs, "", "")
    largest = np.finfo(np.float16).max
    return g.again(x, low or g.like(-largest, x), high or g.like(largest, x))


def _quantize(g: Respeller, typed: TypedNode) -> list[str]:
    _require({typed.element(0), typed.element(1)} <= {FLOAT, FLOAT16})
    return g.again(*(g.cast(name, FLOAT) for name in g.node.inputs[:2]))


def _scatter(g: Respeller, typed: TypedNode) -> list[str]:
    data, indices, updates = g.node.inputs
    _require(g.element(data) in (FLOAT16, BFLOAT16, BOOL))
    (y,) = g.again(g.cast(data, FLOAT), indices, g.cast(updates, FLOAT))
    return [g.cast(y, g.element(data))]


_WRITERS: dict[str, Callable[[Respeller, TypedNode], Sequence[str]]] = {
    windows.CONVS: _conv,
    windows.POOLS: _pool,
    windows.GLOBAL_POOLS: _global_pool,
    standard.NORMS: _norm,
    standard.RECURRENT: _recurrent,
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
RESPELLINGS = by_label(_WRITERS)


def respell(draft: Draft, target: Target, is_cast: bool) -> None:
    """Respell each node that meets a fault in the targeted release or a later one.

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
            typed = TypedNode.of(node.operation, node.inputs, type_of, constants.get, node.outputs)
            # Every release sizes the results of a subgraph by the older meaning of ceil_mode.
            is_missized = typed.get("ceil_mode") and graph is not draft.model.graph
            if faulty := (ALL_RELEASES if is_missized else wanted) - _faultless(typed):
                suspects[node] = faulty
    if not suspects:
        return
    root = Editor(draft)
    for editor in root.walk():
        type_of = known_types(editor.graph).get
        for node in filter(suspects.__contains__, editor.nodes()):
            g = Respeller(editor, node, target, is_cast)
            typed = TypedNode.of(node.operation, node.inputs, type_of, outputs=node.outputs)
            with suppress(NotExpressibleError), draft.shapes.conditionally():
                results = RESPELLINGS[node.operation.label](g, typed)
                if g.releases & target.release and g.releases & suspects[node]:
                    g.replace(*results)
    root.finish()


def _faultless(typed: TypedNode) -> Releases:
    """The releases that compute the node rightly.

    Faults of some ARM processors do not count, nor do faults of old releases on some inputs only.
    """
    releases = ALL_RELEASES
    for fault in faults_of(typed):
        if not fault.is_on_arm and (fault.is_certain or fault.releases & NEWEST_RELEASE):
            releases -= fault.releases
    return releases
