"""Say which form calibration has given each layer, and why."""

from collections.abc import Iterator, Mapping, Sequence

from ort_convert.graph.model import Node
from ort_convert.passes.calibrating.writing import IntegerRecipe
from ort_convert.passes.compressing.names import Names
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.results import CalibratedLayer, StoredWeight

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN")


def integer_weights(graph: Editor, recipe: IntegerRecipe, names: Names) -> Iterator[StoredWeight]:
    for unit, layer in recipe.layers.items():
        tensor = graph.constant(unit.node.inputs[1])
        assert tensor
        known = names.of(tensor.payload)
        yield StoredWeight(
            name=known.weight(tensor.name),
            layers=known.readers,
            form="int8",
            stored_bytes=layer.codes.expected_length + 4 * layer.steps.size,
            relative_error=layer.loss,
            rounds_input=True,
        )


def described_layers(
    root: Editor, names: Names, weights: Sequence[StoredWeight], reasons: Mapping[Node, str]
) -> Iterator[CalibratedLayer]:
    """`reasons` has each layer with an integer kernel, and says why if the file does not use it."""
    stored = {weight.name: weight for weight in weights}
    for graph in root.walk():
        for node in graph.nodes():
            label, tensor = node.operation.label, graph.constant(input_at(node, 1))
            if label not in LAYERS or not tensor:
                continue
            known = names.of(tensor.payload)
            weight = stored.get(known.weight(tensor.name))
            is_integer = reasons.get(node) == ""
            in_float = not is_integer and not (weight and weight.rounds_input)
            reason = reasons.get(node) or (weight.reason if weight else "")
            if in_float and node not in reasons:
                reason = "; ".join(filter(None, [_why_float(label, graph is root), reason]))
            other_name = (*known.layers, node.outputs[0])[0]
            yield CalibratedLayer(
                name=node.name if node.name in known.layers else other_name,
                operator=label,
                form="integer" if is_integer else weight.form if weight else "float",
                computes_in_float=in_float,
                reason="" if is_integer else reason,
            )


def _why_float(label: str, is_in_main_graph: bool) -> str:
    if not is_in_main_graph:
        return "the samples do not show the values inside a subgraph"
    if label in ("Gemm", "MatMul"):
        return "its input is not rounded, as that would save little or lose much"
    return f"the target has no integer kernel for this {label}"
