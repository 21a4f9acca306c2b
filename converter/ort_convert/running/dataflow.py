"""What a graph computes from what, and so which roles its inputs play."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import product

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import Function, FunctionKey, Graph, Model, Node, OnnxModel
from ort_convert.graph.walk import all_nodes, names_read, sorted_nodes
from ort_convert.target.operators.traits import Trait, op_types_with

# The values of these operands set the size of an operator's output, or the number of its rounds.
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
# These operands tell a recurrent layer how much to read, and fused attention how full its cache is.
LENGTH_OPERANDS = {**dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)), "ReverseSequence": (1,)}
CACHE_LENGTH_OPERANDS = {"GroupQueryAttention": (5, 6)}
# Only so many leading operands lend their values to an operator's output. The rest give its shape.
SHAPE_READERS = {"Shape": 0, "Size": 0}
SHAPERS = {
    **SHAPE_READERS,
    **dict.fromkeys(("ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike"), 0),
    **dict.fromkeys(("CastLike", "Expand", "Reshape", "Tile"), 1),
}
ROUNDERS = ("Ceil", "Floor", "Round")
RANDOM_OPERATORS = op_types_with(Trait.RANDOM)


def draws_random(node: Node) -> bool:
    may_train = node.operation.label == "Dropout" and any(node.inputs[2:])
    return may_train or node.operation.op_type in RANDOM_OPERATORS


def with_inner(node: Node) -> list[Node]:
    """A node, and the nodes of its subgraphs at any depth."""
    return [node, *(inner for body in node.operation.subgraphs for inner in all_nodes(body.value))]


class DataFlow:
    """The nodes of a main graph that depend on the inputs or on chance, in running order."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = sorted_nodes(graph, (), "", lambda problem: None)
        self.varying = self.values_after(draws_random, {*graph.inputs} - {*graph.constant_names})
        self.nodes = [node for node in self.nodes if not self.varying.isdisjoint(node.outputs)]
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self._places = {node: place for place, node in enumerate(self.nodes)}

    def nodes_before(self, name: str, starts: Collection[str] = ()) -> list[Node]:
        """The nodes that compute a value, from the nearest values among `starts`."""
        found: set[Node] = set()
        pending = [name]
        while pending:
            node = self.producers.get(pending.pop())
            if node and node not in found:
                found.add(node)
                if node.operation.label not in SHAPE_READERS:
                    pending += (read for read in names_read(node) if read not in starts)
        return sorted(found, key=self._places.__getitem__)

    def values_after(self, is_start: Callable[[Node], bool], also: Iterable[str] = ()) -> set[str]:
        """The values that such nodes make, those in `also`, and all that is computed from them."""
        found = set(also)
        for node in self.nodes:
            if any(map(is_start, with_inner(node))) or not found.isdisjoint(names_read(node)):
                found.update(filter(None, node.outputs))
        return found


def _functions(model: Model) -> dict[FunctionKey, Function]:
    return model.functions if isinstance(model, OnnxModel) else {}


def _reachable_nodes(model: Model, flags: Mapping[str, bool] = {}) -> list[Node]:
    graphs = [model.graph, *(function.body for function in _functions(model).values())]
    for graph in graphs:  # The list grows on the way.
        graphs += [body for node in graph.nodes for body in _bodies(node, flags)]
    return [node for graph in graphs for node in graph.nodes]


def _is_decided(node: Node, flags: Mapping[str, bool]) -> bool:
    return node.operation.label == "If" and node.inputs[0] in flags


def _bodies(node: Node, flags: Mapping[str, bool]) -> list[Graph]:
    """A node's subgraphs, without the branch that a known condition in `flags` rules out."""
    if _is_decided(node, flags):
        return [node.operation.get("then_branch" if flags[node.inputs[0]] else "else_branch")]
    return [attribute.value for attribute in node.operation.subgraphs]


def steering_values(model: Model) -> set[str]:
    """The values that decide how much time or memory a run takes, as a trip count does."""
    loops = (node for node in _reachable_nodes(model) if node.operation.label == "Loop")
    conditions = [name for loop in loops for body in _bodies(loop, {}) for name in body.outputs[:1]]
    names = [*_operands(model, WORK_OPERANDS), *conditions]
    return upstream(names, origins_of(model, SHAPE_READERS))


def durations(model: Model) -> list[str]:
    """The values that are rounded from the data and set a size, as a voice's phonemes' lengths."""
    rounded = [node.outputs[0] for node in model.graph.nodes if node.operation.label in ROUNDERS]
    origins, steering = origins_of(model, SHAPE_READERS), steering_values(model)
    data = {*model.graph.inputs} - {*model.graph.constant_names}
    return [name for name in rounded if name in steering and data & upstream([name], origins)]


def values_reaching(model: Model, slots: Mapping[str, tuple[int, ...]]) -> set[str]:
    """The values that flow into those operands, such as `LENGTH_OPERANDS`."""
    return upstream(_operands(model, slots), origins_of(model, SHAPE_READERS))


def dividing_values(model: Model) -> set[str]:
    """The values that may end up as an integer divisor. Older releases crash on a zero there."""

    def is_float(node: Node) -> bool:
        target = ELEMENTS.get(node.operation.get("to")) if node.operation.label == "Cast" else None
        return target is not None and "int" not in target.name

    gathers = dict.fromkeys(("Gather", "GatherBlockQuantized", "GatherElements", "GatherND"), 1)
    origins = origins_of(model, SHAPE_READERS | gathers, ignored=is_float)
    return upstream(_operands(model, DIVISORS), origins)


def _operands(model: Model, slots: Mapping[str, tuple[int, ...]]) -> list[str]:
    return [
        name
        for node in _reachable_nodes(model)
        for slot, name in enumerate(node.inputs)
        if slot in slots.get(node.operation.op_type, ())
    ]


def upstream(names: Iterable[str], origins: Mapping[str, list[str]]) -> set[str]:
    """All that flows into those values. A name that two scopes share can only enlarge the set."""
    found, pending = {""}, list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += origins.get(name, ())
    return found


def origins_of(
    model: Model,
    followed: Mapping[str, int],
    flags: Mapping[str, bool] = {},
    ignored: Callable[[Node], bool] = lambda node: False,
) -> dict[str, list[str]]:
    """What each value is computed from. `followed` says how many of a node's operands count."""
    origins = defaultdict(list)
    for node in _reachable_nodes(model, flags):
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
        # Each round of a loop reads what the round before has returned.
        yield from zip(body.inputs[operation.label == "Loop" :], body.outputs, strict=False)
