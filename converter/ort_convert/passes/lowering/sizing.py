"""Fix what a model's inputs leave open: their sizes, and weights that an app may override."""

from collections import defaultdict
from collections.abc import Collection
from math import prod

from ort_convert.errors import ConvertError, Reporter, item_place, listed, quote
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import (
    Sizing,
    TensorType,
    describe_shape,
    shape_of,
    shapes_conflict,
)
from ort_convert.graph.walk import all_graphs, node_place
from ort_convert.target.operators.typed_node import fixed_sizes

MOST_LISTED = 20


def dimension_names(graph: Graph) -> list[str]:
    shapes = (shape_of(graph.types.get(name)) or () for name in graph.inputs)
    return list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))


def check_names(
    sizing: Sizing, dimensions: Collection[str], inputs: Collection[str], owner: str
) -> None:
    kinds = (("dimension", sizing.dims, dimensions), ("input", sizing.shapes, inputs))
    for kind, given, known in kinds:
        for name in sorted(set(given) - set(known)):
            names = listed(known, most=MOST_LISTED)
            listing = f"There are {names}" if known else "None has a name: use --shape"
            raise ConvertError(f"{owner} no {kind} {quote(name)}. {listing}.")


def fix_sizes(graph: Graph, sizing: Sizing) -> dict[str, int]:
    """Write the sizes into the graph's inputs, and return the size of each fixed name.

    Outputs get theirs from inference: an exporter may have given an input's name to another size.
    """
    if not sizing.is_shared:
        check_names(sizing, dimension_names(graph), graph.inputs, "the model has")
    named: dict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(graph.inputs):
        if name in sizing.shapes:
            declared, shape = graph.types.get(name), tuple(sizing.shapes[name])
            place = item_place("graph.input", index, name)
            if not isinstance(declared, TensorType) or shapes_conflict(
                declared, TensorType(0, shape)
            ):
                is_tensor = isinstance(declared, TensorType)
                has = describe_shape(shape_of(declared)) if is_tensor else "no shape"
                cause = f"it has {has}, which {list(shape)} contradicts. Correct the --shape."
                raise ConvertError(cause, place)
            for symbol, size in zip(declared.shape or (), shape, strict=False):
                if isinstance(symbol, str):
                    if (given := sizing.dims.get(symbol, size)) != size:
                        raise ConvertError(
                            f"--dim makes {quote(symbol)} {given}, and the --shape {list(shape)} "
                            f"makes it {size}. Correct either, or give each input its --shape.",
                            place,
                        )
                    named[symbol].add(size)
            graph.types[name] = declared._replace(shape=shape)
    sizes = {name: min(found) for name, found in named.items() if len(found) == 1} | {**sizing.dims}
    # What a subgraph declares is a claim, which inference tests before it believes it.
    for inner in all_graphs(graph):
        for name in inner.inputs:
            found = inner.types.get(name)
            if isinstance(found, TensorType) and found.shape:
                fixed = (sizes.get(n, n) if isinstance(n, str) else n for n in found.shape)
                inner.types[name] = found._replace(shape=tuple(fixed))
    return sizes


def fix_weights(graph: Graph) -> None:
    """Make constants of the inputs that have an initializer."""
    weights = set(graph.constant_names)
    for name in weights.intersection(graph.inputs).difference(graph.outputs):
        graph.types.pop(name, None)
    graph.inputs = [name for name in graph.inputs if name not in weights]


def check_reshapes(graph: Graph, report: Reporter) -> None:
    """Inference takes a Reshape's target at its word, and the kernel does not."""
    for node in graph.nodes:
        if node.operation.label == "Reshape":
            before, after = (shape_of(graph.types.get(n[0])) for n in (node.inputs, node.outputs))
            old, new = fixed_sizes(before), fixed_sizes(after)
            if old is not None and new is not None and prod(old) != prod(new):
                change = f"{describe_shape(before)} into {describe_shape(after)}"
                report(contradiction(f"Reshape cannot turn {change}", node_place("", node)))


def contradiction(cause: str, place: str) -> ConvertError:
    return ConvertError(f"with the sizes given, {cause}. Give others.", place)
