"""Save fusions in a file of standard operators, for the CPU to replay on what accelerators leave.

A fusion is recorded where the rule of level `cpu` would fire, and would write just the node that
the runtime's action makes of the same inputs.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import product

import numpy as np

from ort_convert.graph.model import Node, OrtModel, OrtNode, SavedOptimization, Selection
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.optimizing.context import CPU, Context, Policy
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.quantized.pairs import returns_same
from ort_convert.passes.optimizing.quantized.quantization import dequantized, quantized
from ort_convert.passes.optimizing.rule import RULES, Rehearsal, Setback
from ort_convert.passes.optimizing.unoptimized import LeftNode, on_integer_layers
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.target.operators.saved_fusions import CONV_ACTIVATION, QDQ, replaying_releases
from ort_convert.target.operators.signatures import resolver_entry
from ort_convert.target.operators.traits import DEQUANTIZE, QUANTIZE

ABSENT = 0xFFFFFFFF
NEEDS_CONSTANTS = Setback(
    "a saved fusion cannot take its bias or zero points; try --optimize cpu", Cause.LEVEL
)
# Per rule, the runtime's action that does the same. Concat's action fails in a minimal build.
ACTIONS = {
    "fuse_quantized_conv": "Conv",
    "fuse_quantized_matmul": "MatMul",
    "fuse_quantized_gemm": "Gemm",
    "fuse_quantized_arithmetic": "2DQ",
    "fuse_quantized_where": "Where",
    "fuse_quantized_activation": "1DQ",
    "fuse_quantized_pool": "1DQ",
    "fuse_quantized_softmax": "1DQ",
    "move_integers": "drop",
    "fuse_activation_into_conv": "ConvAct",
}


def save_fusions(draft: Draft, policy: Policy) -> Counter[str]:
    """Add records and their resolver entries to a wired model. Return how many each rule made."""
    model, root = draft.model, Editor(draft)
    assert isinstance(model, OrtModel)
    rehearsing = policy._replace(level=CPU, providers=(), heeds_build=True, only_records=True)
    context = Context.fresh(rehearsing, root)
    rules = [RULES[name] for name in ACTIONS if name not in policy.skip_rules]
    counts, left = Counter[str](), []
    for graph, stored in zip(root.walk(), all_graphs(model.graph), strict=True):
        taken: set[int] = set()
        for node, rule in product(graph.nodes(), rules):
            if node.operation.label not in rule.labels:
                continue
            g = Rehearsal(graph, node, context)
            with np.errstate(all="ignore"):
                is_replayable = rule.apply(g, node) and not g.constants
            if g.reason or g.constants:
                left.append(LeftNode(rule.name, node, *(g.reason or NEEDS_CONSTANTS)))
            record = _record(g, ACTIONS[rule.name]) if is_replayable else None
            if not record or policy.releases - replaying_releases(record):
                continue
            if taken.isdisjoint(record.node_indices):
                taken.update(set(record.node_indices) - {ABSENT})
                stored.saved_optimizations.append(record)
                counts[rule.name] += 1
                operation = g.written[0].operation
                schema = draft.schema(operation.op_type, operation.domain)
                if record.produced and schema:
                    model.resolver.setdefault(operation.identifier, resolver_entry(schema))
    if not policy.target.provider:
        draft.warnings += on_integer_layers(left)
    # Replaying moves nodes to another layout, whose kernels the build may lack.
    if policy.target.build and policy.target.build.lacks(model):
        counts.clear()
        for stored in all_graphs(model.graph):
            stored.saved_optimizations.clear()
    return counts


def _record(g: Rehearsal, action: str) -> SavedOptimization | None:
    graph, node = g.graph, g.node
    produced = (g.written[0].operation.identifier,)
    if action == "ConvAct":
        conv = graph.producer(node.inputs[0], "Conv")
        nodes = _numbers([conv, node])
        record = SavedOptimization(CONV_ACTIVATION, nodes, action, _selection(0, 1), produced)
        return record if conv and node.operation.label != "Mul" else None
    data = {"drop": node.inputs[:1], "Where": node.inputs[1:]}.get(action, node.inputs)
    before = [graph.sole_producer(name, *DEQUANTIZE) for name in data if name]
    after = graph.sole_consumer(node.outputs[0], *QUANTIZE)
    if action == "drop":
        x, y = dequantized(graph, node.inputs[0]), quantized(graph, node.outputs[0])
        if not (x and y and returns_same(x, y)) or len(g.written) != 2 or len(node.outputs) > 1:
            return None
    elif g.replaced == [node.outputs[0]]:
        after = None
    # An action gives an absent zero point the wrong shape or sign. A bias's is never read.
    pairs = [*(before[:2] if action in ("Conv", "Gemm") else before), *filter(None, [after])]
    if not all(before) or not all(pair and input_at(pair, 2) for pair in pairs):
        return None
    if len(set(before)) < len(before):
        return None
    if action in ("Conv", "Gemm"):
        before += [None] * (3 - len(before))
    selection = _selection(len(before), int(after is not None))
    nodes = _numbers([*before, node, *filter(None, [after])])
    return SavedOptimization(QDQ, nodes, action, selection, () if action == "drop" else produced)


def _numbers(nodes: Iterable[Node | None]) -> tuple[int, ...]:
    return tuple(node.number if isinstance(node, OrtNode) else ABSENT for node in nodes)


def _selection(inputs: int, outputs: int) -> Selection:
    return Selection(inputs, outputs, 0, 0, 0, 0)
