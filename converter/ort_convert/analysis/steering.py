"""What a graph tells of its runs: which values are unsafe to vary, and whether chance enters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import Function, FunctionKey, Model, Node, OnnxModel
from ort_convert.graph.walk import all_graphs

# Per operator, the operands whose values set the size of its output or the number of its rounds.
WORK_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Expand", "Tile", "Pad", "OneHot", "Upsample", "CenterCropPad"), (1,)),
    **dict.fromkeys(("AffineGrid", "Col2Im", "DFT"), (1,)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), (0, 1)),
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"), (1, 2, 3, 4)),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
DIVISORS = {"Div": (1,), "Mod": (1,)}
RANDOM_OPERATORS = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    *("RandomUniformLike", "Sampling"),
}


def is_random(model: Model) -> bool:
    return any(
        node.operation.op_type in RANDOM_OPERATORS
        or (node.operation.label == "Dropout" and any(node.inputs[2:]))  # It may be training.
        for node in _all_nodes(model)
    )


def _functions(model: Model) -> dict[FunctionKey, Function]:
    return model.functions if isinstance(model, OnnxModel) else {}


def _all_nodes(model: Model) -> list[Node]:
    roots = [model.graph, *(function.body for function in _functions(model).values())]
    return [node for root in roots for graph in all_graphs(root) for node in graph.nodes]


def steering_values(model: Model) -> set[str]:
    """Those that decide how much time or memory a run takes, as a speed or a trip count does."""
    return _upstream(model, WORK_OPERANDS, lambda node: len(node.inputs))


def dividing_values(model: Model) -> set[str]:
    """Those that may end up as an integer divisor. Older releases crash on a zero there."""

    def operands_that_count(node: Node) -> int:
        target = ELEMENTS.get(node.operation.get("to")) if node.operation.label == "Cast" else None
        if target and "int" not in target.name:
            return 0
        return 1 if node.operation.op_type.startswith("Gather") else len(node.inputs)

    return _upstream(model, DIVISORS, operands_that_count)


def _upstream(
    model: Model, operands: Mapping[str, tuple[int, ...]], followed: Callable[[Node], int]
) -> set[str]:
    """All that flows into those operands. Names that scopes share only make the set too large."""
    origins = defaultdict(list)
    pending: list[str] = []
    for node in _all_nodes(model):
        slots = operands.get(node.operation.op_type, ())
        pending += (name for slot, name in enumerate(node.inputs) if slot in slots)
        if node.operation.label == "Loop" and "Loop" in operands:  # The body's own condition.
            pending += (name for a in node.operation.subgraphs for name in a.value.outputs[:1])
        for name, origin in _flows(model, node, followed(node)):
            origins[name].append(origin)
    found = {""}
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += origins[name]
    return found


def _flows(model: Model, node: Node, followed: int) -> Iterator[tuple[str, str]]:
    """Pairs of a value and one that it is computed from."""
    operation = node.operation
    if function := _functions(model).get((operation.domain, operation.op_type, operation.overload)):
        yield from zip(function.body.inputs, node.inputs, strict=False)
        yield from zip(node.outputs, function.body.outputs, strict=False)
    elif operation.label not in ("Shape", "Size"):
        yield from ((name, origin) for name in node.outputs for origin in node.inputs[:followed])
    for body in (attribute.value for attribute in operation.subgraphs):
        yield from zip(reversed(body.inputs), reversed(node.inputs), strict=False)
        yield from zip(reversed(node.outputs), reversed(body.outputs), strict=False)
        # What one round returns, the next one reads.
        yield from zip(body.inputs[operation.label == "Loop" :], body.outputs, strict=False)
