"""What a graph tells of its runs: the roles of values, and whether chance enters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import Function, FunctionKey, Graph, Model, Node, OnnxModel
from ort_convert.target.operators.traits import Trait, op_types_with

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
LENGTH_OPERANDS = {**dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)), "ReverseSequence": (1,)}
CACHE_LENGTH_OPERANDS = {"GroupQueryAttention": (5, 6)}
# Per operator, how many leading operands lend their values to the output. The rest shape it.
SHAPE_READERS = {"Shape": 0, "Size": 0}
SHAPERS = {
    **SHAPE_READERS,
    **dict.fromkeys(("ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike"), 0),
    **dict.fromkeys(("CastLike", "Expand", "Reshape", "Tile"), 1),
}
RANDOM_OPERATORS = op_types_with(Trait.RANDOM)


def draws(node: Node) -> bool:
    is_training = node.operation.label == "Dropout" and any(node.inputs[2:])  # Or it may be.
    return is_training or node.operation.op_type in RANDOM_OPERATORS


def is_random(model: Model) -> bool:
    return any(map(draws, _all_nodes(model)))


def _functions(model: Model) -> dict[FunctionKey, Function]:
    return model.functions if isinstance(model, OnnxModel) else {}


def _all_nodes(model: Model, flags: Mapping[str, bool] = {}) -> list[Node]:
    graphs = [model.graph, *(function.body for function in _functions(model).values())]
    for graph in graphs:  # It grows.
        graphs += [body for node in graph.nodes for body in _bodies(node, flags)]
    return [node for graph in graphs for node in graph.nodes]


def _is_decided(node: Node, flags: Mapping[str, bool]) -> bool:
    return node.operation.label == "If" and node.inputs[0] in flags


def _bodies(node: Node, flags: Mapping[str, bool]) -> list[Graph]:
    """Without the branch that a flag rules out."""
    unused = ""
    if _is_decided(node, flags):
        unused = "else_branch" if flags[node.inputs[0]] else "then_branch"
    return [attribute.value for attribute in node.operation.subgraphs if attribute.name != unused]


def steering_values(model: Model) -> set[str]:
    """Those that decide how much time or memory a run takes, as a speed or a trip count does."""
    bodies = (
        body
        for node in _all_nodes(model)
        if node.operation.label == "Loop"
        for body in _bodies(node, {})
    )
    conditions = [name for body in bodies for name in body.outputs[:1]]
    return _upstream(
        [*_operands(model, WORK_OPERANDS), *conditions], _origins(model, SHAPE_READERS)
    )


def length_values(model: Model) -> set[str]:
    """Those that tell a recurrent layer how much of each sequence to read."""
    return _upstream(_operands(model, LENGTH_OPERANDS), _origins(model, SHAPE_READERS))


def cache_length_values(model: Model) -> set[str]:
    """Those that tell fused attention how full its cache is. The kernel indexes by them."""
    return _upstream(_operands(model, CACHE_LENGTH_OPERANDS), _origins(model, SHAPE_READERS))


def dividing_values(model: Model) -> set[str]:
    """Those that may end up as an integer divisor. Older releases crash on a zero there."""

    def is_float(node: Node) -> bool:
        target = ELEMENTS.get(node.operation.get("to")) if node.operation.label == "Cast" else None
        return target is not None and "int" not in target.name

    gathers = dict.fromkeys(("Gather", "GatherBlockQuantized", "GatherElements", "GatherND"), 1)
    origins = _origins(model, SHAPE_READERS | gathers, ignored=is_float)
    return _upstream(_operands(model, DIVISORS), origins)


def tracer(model: Model, flags: Mapping[str, bool], values_only: bool) -> Callable[[str], set[str]]:
    """Maps a value to all that it is computed from, given the conditions in `flags`."""
    origins = _origins(model, SHAPERS if values_only else {}, flags)
    return lambda name: _upstream([name], origins)


def _operands(model: Model, slots: Mapping[str, tuple[int, ...]]) -> list[str]:
    return [
        name
        for node in _all_nodes(model)
        for slot, name in enumerate(node.inputs)
        if slot in slots.get(node.operation.op_type, ())
    ]


def _upstream(names: Iterable[str], origins: Mapping[str, list[str]]) -> set[str]:
    """All that flows into those values. Names that scopes share only make the set too large."""
    found, pending = {""}, list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += origins.get(name, ())
    return found


def _origins(
    model: Model,
    followed: Mapping[str, int],
    flags: Mapping[str, bool] = {},
    ignored: Callable[[Node], bool] = lambda node: False,
) -> dict[str, list[str]]:
    """What each value is computed from. Of the operators in `followed`, so many operands count."""
    origins = defaultdict(list)
    for node in _all_nodes(model, flags):
        count = 0 if ignored(node) or _is_decided(node, flags) else None
        operands = node.inputs[: followed.get(node.operation.op_type, count)]
        for name, origin in _flows(model, node, operands, _bodies(node, flags)):
            origins[name].append(origin)
    return origins


def _flows(
    model: Model, node: Node, operands: Iterable[str], bodies: list[Graph]
) -> Iterator[tuple[str, str]]:
    """Pairs of a value and one that it is computed from."""
    operation = node.operation
    if function := _functions(model).get((operation.domain, operation.op_type, operation.overload)):
        yield from zip(function.body.inputs, node.inputs, strict=False)
        yield from zip(node.outputs, function.body.outputs, strict=False)
    else:
        yield from product(node.outputs, operands)
    for body in bodies:
        yield from zip(reversed(body.inputs), reversed(node.inputs), strict=False)
        yield from zip(reversed(node.outputs), reversed(body.outputs), strict=False)
        # What one round returns, the next one reads.
        yield from zip(body.inputs[operation.label == "Loop" :], body.outputs, strict=False)
