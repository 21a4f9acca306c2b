"""Save fusions in a file of standard operators, for the CPU to replay on what accelerators leave.

A fusion is recorded where the rule of level `cpu` would fire, and would write just the node that
the runtime's action makes of the same inputs.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import product

import numpy as np

from ort_convert.errors import Reporter
from ort_convert.graph.model import Node, OrtGraph, OrtNode, SavedOptimization, Selection
from ort_convert.passes.optimizing.leftovers import INTEGER_LAYERS, on_float_layers
from ort_convert.passes.optimizing.matching import DEQUANTIZE, QUANTIZE, input_at
from ort_convert.passes.optimizing.quantized.pairs import returns_same
from ort_convert.passes.optimizing.quantized.quantization import dequantized, quantized
from ort_convert.passes.optimizing.rounding import Rounding
from ort_convert.passes.optimizing.rule import CPU, RULES, Heed, Rehearsal, Run, Settings
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.pipeline.finishing import Lowered
from ort_convert.target.checks.support import check_support
from ort_convert.target.operators.saved_fusions import CONV_ACTIVATION, QDQ, replaying_releases
from ort_convert.target.operators.signatures import resolver_entry

ABSENT = 0xFFFFFFFF
NEEDS_CONSTANTS = "a saved fusion cannot take its bias or zero points; try --optimize cpu"
# Per rule, the runtime's action that does the same. That for Concat fails in a minimal build.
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


def with_saved_fusions(
    lowered: Lowered, source: Draft, settings: Settings, report: Reporter
) -> Lowered:
    """Add records, and their resolver entries, to the wired form of a draft."""
    model = lowered.model
    draft = Draft(model, source.release, source.shapes, source.fresh_name)
    root, run = Editor(draft), Run(settings._replace(level=CPU, heeds_build=Heed.ALWAYS))
    run.only_records, run.rounding, run.providers = True, Rounding(root), []
    rules = [RULES[name] for name in ACTIONS if name not in settings.skip_rules]
    counts, in_float = Counter(lowered.optimizations), []
    for graph in root.walk():
        assert isinstance(graph.graph, OrtGraph)
        taken: set[int] = set()
        for node, rule in product(graph.nodes(), rules):
            if node.operation.label not in rule.labels:
                continue
            g = Rehearsal(graph, node, run)
            with np.errstate(all="ignore"):
                is_replayable = rule.apply(g, node) and not g.constants
            cause = g.reason.text if g.reason else NEEDS_CONSTANTS * bool(g.constants)
            if cause and rule.name in INTEGER_LAYERS and not settings.target.provider:
                in_float.append((node, cause))
            record = _record(g, ACTIONS[rule.name]) if is_replayable else None
            if not record or settings.releases - replaying_releases(record):
                continue
            if taken.isdisjoint(record.node_indices):
                taken.update(set(record.node_indices) - {ABSENT})
                graph.graph.saved_optimizations.append(record)
                counts[rule.name] += 1
                operation = g.written[0].operation
                schema = draft.schema(operation.op_type, operation.domain)
                if record.produced and schema:
                    model.resolver.setdefault(operation.identifier, resolver_entry(schema))
    if settings.target.build and settings.target.build.lacks(model):  # As replaying moves layouts.
        counts = Counter(lowered.optimizations)
        for graph in root.walk():
            assert isinstance(graph.graph, OrtGraph)
            graph.graph.saved_optimizations.clear()
    releases = check_support(model, settings.target, report).releases
    return lowered._replace(
        releases=releases,
        optimizations=dict(sorted(counts.items())),
        warnings=[*lowered.warnings, *on_float_layers(in_float)],
    )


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
    # An action gives an absent zero point the wrong shape or sign. That of a bias is not read.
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
