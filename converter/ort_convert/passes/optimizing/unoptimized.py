"""Warn of the nodes that the rules have left, where that costs time or accuracy."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ort_convert.errors import printable, quote
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import RANDOM
from ort_convert.passes.optimizing.rule import Setback
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.target.operators.traits import DEQUANTIZE

KEPT_ON_PURPOSE = (*DEQUANTIZE, "Identity")  # These unpack a weight, or give a constant a name.
NO_EVALUATOR = "the converter cannot compute this exactly as the runtime does"
MOST_WARNINGS = 5
# What the user loses when each of these rules gives up on a quantised layer.
INTEGER_LAYERS = dict.fromkeys(
    ("fuse_quantized_conv", "fuse_quantized_matmul", "fuse_quantized_gemm"),
    "runs in float on the CPU{}, which is slower",
) | {"keep_product_from_saturating": "can give wrong results on x86 without VNNI{}"}


class LeftNode(NamedTuple):
    """A node that a rule has recognised, and given up on."""

    rule: str
    node: Node
    reason: str  # The first obstacle that the rule met. There may be more.
    cause: Cause
    release: str | None


def on_unfolded(nodes: Iterable[tuple[Node, Setback | None]]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Node]] = {}
    for node, reason in nodes:
        operation = node.operation
        is_kept = operation.label in KEPT_ON_PURPOSE or (reason and reason.cause is Cause.STORAGE)
        if not (is_kept or operation.op_type in RANDOM or operation.subgraphs):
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


def on_integer_layers(left: Iterable[LeftNode]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Node]] = {}
    for name, node, reason, *_ in left:
        if name in INTEGER_LAYERS:
            groups.setdefault((INTEGER_LAYERS[name], reason), []).append(node)
    for (effect, cause), (first, *others) in list(groups.items())[:MOST_WARNINGS]:
        name, more = quote(first.name or first.outputs[0]), f", like {len(others):,} more"
        effect = effect.format(more * bool(others))
        yield f"The quantised {first.operation.op_type} {name} {effect}: {cause}."


def on_overridable(root: Editor) -> Iterator[str]:
    names = [x for x in root.initializers if root.use_count(x) and not root.constant(x)]
    if names:
        more = f" and {len(names) - 1:,} more are" if names[1:] else " is"
        yield (
            f"The weight {quote(names[0])}{more} also listed among the inputs, so an app may "
            "override them, and nothing is folded or fused with them. If yours does not, convert "
            "with --constant-weights."
        )
