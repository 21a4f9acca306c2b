"""Find the twins: the inner values that both the source and the converted file compute.

A *part* is the nodes that compute a twin from the nearest twins before it.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.elements import FLOAT16, INT8, INT16, UINT8, UINT16
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs, renamed
from ort_convert.passes.lifting.casts import RUNTIME_PREFIX
from ort_convert.passes.optimizing.quantized.saturation import KERNELS
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.measures import magnitude, same_shapes
from ort_convert.running.session import Values

WIDENED = "/float32"  # Our suffix for a float16 value that is computed in float32.
UNSIGNED = "ort_convert/unsigned/"
EIGHT_BITS = 4  # With this `accuracy_level`, MatMulNBits rounds its input to eight bits.
QUANTISED_TYPES = (INT8, UINT8, INT16, UINT16)
JUMPING = ("Ceil", "Floor", "Hardmax", "Round", "Sign")  # These choose, though they give floats.
GPU_LEEWAY = 10  # A GPU's functions are coarser than the CPU's, and it sums float16 in float16.
LARGEST_HALF = 65504
SAMPLED = 512  # So many elements tell quantised tensors apart.
MOST_DISTANCE = 0.5  # Quantised twins differ by at most this share of their spread.


class Twins:
    """The twins on one set of inputs. All mappings but `in_source` go by the file's names.

    `source` and `converted` are the given `form` of `plain_source` and `plain_converted`.
    """

    def __init__(
        self,
        source: InnerValues,
        converted: InnerValues,
        feeds: Values,
        form: Callable[[InnerValues], InnerValues],
    ) -> None:
        self.plain_source = source.without_ifs(feeds)
        self.plain_converted = converted.without_ifs(feeds)
        source, converted = form(self.plain_source), form(self.plain_converted)
        self.source, self.converted, self.feeds = source, converted, feeds
        self.leeway = GPU_LEEWAY if converted.is_on_provider else 1  # A factor for rounding.
        known = {_our_name(name): name for name in source.tensors}
        if converted.is_on_provider:  # A provider keeps in float16 what the CPU widens.
            known = {name.removesuffix(WIDENED): own for name, own in known.items()} | known
        named = {n: known[_our_name(n)] for n in converted.tensors if _our_name(n) in known}
        unmatched = [name for name in _quantised(converted) if name not in named]
        candidates = _quantised(source) if unmatched else []
        self.in_source = source.run(feeds, [*named.values(), *candidates])
        self.actual = converted.run(feeds, [*named, *unmatched])
        wanted = self.in_source | {n: self.in_source[own] for n, own in named.items()}
        halves = {n: wanted[n] for n, own in named.items() if own == n + WIDENED}
        self.overflows = any(magnitude(value) > LARGEST_HALF for value in halves.values())
        with np.errstate(over="ignore"):
            wanted |= {name: value.astype(np.float16) for name, value in halves.items()}
        self.source_names = {n: named[n] for n in named if same_shapes(self.actual[n], wanted[n])}
        self.source_names |= {name: name for name in source.graph.outputs if name in self.actual}
        self.expected = {name: wanted[name] for name in self.source_names}
        self._match_by_content(unmatched, candidates)
        self.source_twins = set(self.source_names.values())
        self.tensors = [name for name in converted.tensors if name in self.source_names]

    def choices(self) -> dict[str, Node]:
        """The twins that change by jumps, each with the source's node that makes it."""
        producers = self.source.flow.producers
        return {
            name: node
            for name in self.tensors
            if (node := producers.get(self.source_names[name]))
            if self.expected[name].dtype.kind != "f" or node.operation.label in JUMPING
        }

    def source_part(self, name: str) -> list[Node]:
        return self.source.flow.nodes_before(self.source_names[name], self.source_twins)

    def converted_part(self, name: str) -> list[Node]:
        return self.converted.flow.nodes_before(name, self.source_names)

    def leading_to(self, output: str) -> list[str]:
        """The twins that an output is computed from, in running order, and the output itself."""
        made = (name for node in self.converted.flow.nodes_before(output) for name in node.outputs)
        return [*(name for name in made if name in self.source_names), output]

    def is_half(self, node: Node) -> bool:
        """Whether a node of the source gives float16, which kernels may keep wider or not."""
        tensors = self.source.tensors
        return any(x.endswith(WIDENED) or tensors.get(x) == FLOAT16 for x in node.outputs)

    def run_parts(self, passed_on: Values) -> Values:
        """What each part of the converted file gives on the source's values, or on `passed_on`."""
        fed = {name: passed_on.get(name, self.expected[name]) for name in self.tensors}
        return self.converted.run(self.feeds, self.tensors, fed)

    def _match_by_content(self, unmatched: list[str], candidates: list[str]) -> None:
        """Optimisers rename quantised values, as they change their sign or move their channels."""
        by_shape = defaultdict(list)
        for own in candidates:
            plain = self.in_source[own]
            layouts = [plain, np.moveaxis(plain, 1, -1)] if plain.ndim > 2 else [plain]
            for array in layouts if plain.size else ():  # Empty arrays cannot be told apart.
                by_shape[array.shape].append((own, array, _some_elements(array)))
        for name in unmatched:
            value = self.actual[name]
            if alike := by_shape[value.shape]:
                seen = _some_elements(value)
                own, array, some = min(alike, key=lambda each: abs(each[2] - seen).sum())
                if abs(some - seen).mean() <= MOST_DISTANCE * some.std():
                    shift = np.iinfo(value.dtype).min - np.iinfo(array.dtype).min
                    moved = array.astype(np.int32) + shift
                    self.expected[name] = np.asarray(moved, value.dtype, "C")
                    self.source_names[name] = own


def name_of(node: Node) -> str:
    return node.name or node.outputs[0].removesuffix(WIDENED)


def _our_name(name: str) -> str:
    is_the_runtimes = name.startswith(RUNTIME_PREFIX)
    return name.removeprefix(RUNTIME_PREFIX) + WIDENED if is_the_runtimes else name


def _quantised(model: InnerValues) -> list[str]:
    return [name for name, element in model.tensors.items() if element in QUANTISED_TYPES]


def _some_elements(array: Array) -> Array:
    """The elements count from their type's lowest, so that signed and unsigned ones agree."""
    places = np.random.default_rng(0).integers(array.size, size=SAMPLED)
    return np.asarray(array.flat[places], np.int32) - np.iinfo(array.dtype).min


def rounds_input(node: Node) -> bool:
    operation = node.operation
    return operation.op_type == "MatMulNBits" and operation.get("accuracy_level") == EIGHT_BITS


def weight_count(node: Node) -> int:
    """The number of weights of a MatMulNBits, and 0 for any other node."""
    return int(node.operation.get("K", 0) * node.operation.get("N", 0))


def made_exact(model: InnerValues) -> InnerValues:
    """The model without the two losses of its integer kernels, so that twins can agree closely.

    MatMulNBits may round its input to eight bits. And x86 without VNNI adds pairs of unsigned times
    signed bytes in 16 bits, where they can saturate, so signed weights become unsigned.
    """
    root = renamed(model.graph, str)
    graphs = all_graphs(root)
    signed = {t.name: t for graph in graphs for t in graph.initializers if t.element == INT8}
    signed[""] = Tensor("", INT8, (), b"\0")  # An absent zero point is 0.
    types = {name: kind for graph in graphs for name, kind in graph.types.items()}
    used: dict[str, Tensor] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if rounds_input(node):
            kept = [a for a in node.operation.attributes if a.name != "accuracy_level"]
            node.operation = node.operation.with_attributes(kept)
        elif pairs := KERNELS.get(node.operation.label):
            places = [*pairs, *pairs.values()]
            inputs = [*node.inputs, *[""] * (max(places) + 1 - len(node.inputs))]
            is_signed = getattr(types.get(inputs[0]), "element", None) == INT8
            if not is_signed and all(inputs[at] in signed for at in places):
                used |= {UNSIGNED + inputs[at]: signed[inputs[at]] for at in places}
                node.inputs = [UNSIGNED * (at in places) + x for at, x in enumerate(inputs)]
    for name, tensor in used.items():
        raised = np.frombuffer(read_all(tensor.payload), np.uint8) ^ 0x80
        root.initializers.append(Tensor(name, UINT8, tensor.dims, raised.tobytes()))
        root.types[name] = TensorType(UINT8, tensor.dims)
    return model.with_graph(root)
