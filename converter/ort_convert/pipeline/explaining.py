"""What a conversion has changed, and what it has left, with the flags that would help."""

import shlex
from collections import Counter

from ort_convert.graph.model import Graph, Model, Node
from ort_convert.graph.streams.payloads import length_of
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs, all_nodes, own_tensors
from ort_convert.passes.lowering.sizing import dimension_names
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.pipeline.finishing import Lowered
from ort_convert.results import Explanation, Obstacle

REMEDIES = {
    Cause.OVERRIDABLE: "--constant-weights",
    Cause.LEVEL: "--optimize cpu",
    Cause.BUILD: "a build with that kernel",
    Cause.OPSET: "an export for a newer opset",
}
MOST_FLAGS = 3


def explained(source: Model, lowered: Lowered) -> Explanation:
    """Compare the result with the source, whose inputs have the sizes that the options gave."""
    groups: dict[tuple[str, str, str], list[tuple[Node, str]]] = {}
    for rule, node, reason, cause, release in lowered.left:
        if cause is not Cause.STORAGE:
            remedy = REMEDIES.get(cause, "")
            if cause is Cause.OPEN_SIZE:
                remedy = _sizing_flags(source.graph)
            elif cause is Cause.RELEASE and release:
                remedy = f"--runtime-version {release}"
            names_value = cause in (Cause.READERS, Cause.OVERRIDABLE)
            key = (rule, cause.name if names_value else reason, remedy)
            groups.setdefault(key, []).append((node, reason))
    left = (
        Obstacle(
            rule=rule,
            reason=reason,
            node_count=1 + len(others),
            first_node=node.name or node.outputs[0],
            remedy=remedy,
        )
        for (rule, _, remedy), ((node, reason), *others) in groups.items()
    )
    return Explanation(
        operators_before=_operators(source),
        operators_after=_operators(lowered.model),
        weight_bytes_before=_weight_bytes(source),
        weight_bytes_after=_weight_bytes(lowered.model),
        left=tuple(sorted(left, key=lambda o: (not o.remedy, -o.node_count, o.rule))),
    )


def _sizing_flags(graph: Graph) -> str:
    flags = [f"--dim {shlex.quote(f'{name}=N')}" for name in dimension_names(graph)]
    for name in (name for name in graph.inputs if name not in graph.constant_names):
        shape = shape_of(graph.types.get(name))
        if shape is None or None in shape:
            sizes = ",".join(str(n) if isinstance(n, int) else "N" for n in shape or ()) or "N,..."
            flags.append(f"--shape {shlex.quote(f'{name}={sizes}')}")
    return " ".join(flags[:MOST_FLAGS]) + " ..." * (len(flags) > MOST_FLAGS)


def _operators(model: Model) -> dict[str, int]:
    return dict(Counter(node.operation.op_type for node in all_nodes(model.graph)).most_common())


def _weight_bytes(model: Model) -> int:
    tensors = (tensor for graph in all_graphs(model.graph) for tensor in own_tensors(graph))
    return sum(map(length_of, {tensor.payload for tensor in tensors}))
