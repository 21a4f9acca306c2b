"""Warn of work that each run repeats, though it does not depend on what the app feeds."""

from collections.abc import Iterable, Iterator

from ort_convert.errors import printable, quote
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import DEQUANTIZE, RANDOM
from ort_convert.passes.optimizing.rule import Reason
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause

MEANT = (*DEQUANTIZE, "Identity")  # They unpack a weight, or give a constant an output's name.
NO_EVALUATOR = "the converter cannot compute this exactly as the runtime does"
MOST_WARNINGS = 5
INTEGER_LAYERS = ("fuse_quantized_conv", "fuse_quantized_matmul", "fuse_quantized_gemm")


def on_unfolded(nodes: Iterable[tuple[Node, Reason | None]]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Node]] = {}
    for node, reason in nodes:
        operation = node.operation
        is_meant = operation.label in MEANT or (reason and reason.cause is Cause.STORAGE)
        if not (is_meant or operation.op_type in RANDOM or operation.subgraphs):
            key = (operation.op_type, reason.text if reason else NO_EVALUATOR)
            groups.setdefault(key, []).append(node)
    listed = list(groups.items())
    for (op_type, cause), (first, *others) in listed[:MOST_WARNINGS]:
        more = f", like {len(others):,} more" * bool(others)
        name = quote(first.name or next(filter(None, first.outputs), ""))
        yield (
            f"The {printable(op_type)} {name} reads only constants, yet runs at each "
            f"inference{more}: {cause}. To save that time, compute it before the export."
        )
    if rest := sum(len(group) for _, group in listed[MOST_WARNINGS:]):
        yield f"Further nodes on constants run at each inference: {rest:,}."


def on_float_layers(nodes: Iterable[tuple[Node, str]]) -> Iterator[str]:
    """The quantised layers that get no integer kernel, each with the cause."""
    groups: dict[str, list[Node]] = {}
    for node, cause in nodes:
        groups.setdefault(cause, []).append(node)
    for cause, (first, *others) in list(groups.items())[:MOST_WARNINGS]:
        more = f", like {len(others):,} more" * bool(others)
        yield (
            f"The quantised {first.operation.op_type} {quote(first.name or first.outputs[0])} "
            f"runs in float on the CPU{more}, which is slower: {cause}."
        )


def on_overridable(root: Editor) -> Iterator[str]:
    names = [x for x in root.initializers if root.use_count(x) and not root.constant(x)]
    if names:
        more = f" and {len(names) - 1:,} more are" if names[1:] else " is"
        yield (
            f"The weight {quote(names[0])}{more} also listed among the inputs, so an app may "
            "override them, and nothing is folded or fused with them. If yours does not, convert "
            "with --constant-weights."
        )
