"""Where WebGPU runs each node, and what goes wrong where an ORT file disagrees with it.

The provider takes every node for which it has a kernel. The runtime inserts copies between the two
devices when it loads an ONNX file, but never for an ORT file.
"""

import json
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.errors import quote
from ort_convert.graph.model import Graph, Model, Node, Operation, OrtModel, Tensor
from ort_convert.graph.value_types import ValueType, shape_of
from ort_convert.graph.walk import node_place, placed_graphs
from ort_convert.target.checks.wiring import NHWC_DOMAIN, schema_of
from ort_convert.target.facts import PROVIDERS
from ort_convert.target.operators.catalogue import Kernel, Schema, find_schema
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.releases import NO_RELEASES, Releases, releases_from
from ort_convert.target.operators.signatures import (
    Signature,
    matches,
    resolver_entry,
    signature_of,
)
from ort_convert.target.providers.conditions import OfferedNode, ProviderConditions, need
from ort_convert.target.providers.webgpu_faults import faults_of
from ort_convert.target.providers.webgpu_layout import stranding_reads

KNOWN_RELEASES = releases_from(PROVIDERS["webgpu"].oldest_release)
UPLOAD, DOWNLOAD = "MemcpyFromHost", "MemcpyToHost"
LAST_WITH_TRANSPOSE = 24  # In a later opset, the provider leaves each Transpose to the CPU.
OPEN_ENDED = 2**31 - 1
# From this input on, a kernel of the GPU reads from the CPU's memory.
FIRST_HOST_INPUT = by_label(
    {
        f"If Range {UPLOAD}": 0,
        "Clip CumSum DFT Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu": 1,
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin": 1,
        "ReduceProd ReduceSum ReduceSumSquare Unsqueeze": 1,
    }
)
# At load, these move to another domain. No other provider of mobile and web builds looks up a
# kernel for them there, so an empty entry in a file's resolver stops WebGPU alone.
GUARDING = ("BatchNormalization", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool")


@cache
def _kernels() -> dict[str, list[Any]]:
    return dict(json.loads(Path(__file__).with_name("webgpu_kernels.json").read_bytes()))


@cache
def _releases(label: str, version: int, signature: Signature) -> Releases:
    domain, _, op_type = label.rpartition(".")
    schema, found = schema_of(Operation(op_type, (), domain, version)), NO_RELEASES
    for first, last, types, mask in _kernels().get(label, ()):
        kernel = Kernel(Releases(mask), {key: frozenset(types[key].split()) for key in types})
        # An open range serves only its first version, since later ones may differ.
        is_served = version == first or first < version <= last < OPEN_ENDED
        if schema and is_served and matches(kernel, signature, resolver_entry(schema)):
            found |= kernel.releases
    return found


def gpu_releases(operation: Operation, signature: Signature) -> Releases:
    """The releases in which the provider takes such a node."""
    if operation.label == "com.microsoft.Attention":  # It takes no mask and no cache.
        extras = (*signature.inputs[3:5], *signature.inputs[6:7], *signature.outputs[1:])
        if any(extras) or operation.get("past_present_share_buffer"):
            return NO_RELEASES
    return _releases(operation.label, operation.since_version, signature)


def conditions(release: Releases) -> ProviderConditions:
    def check(node: OfferedNode) -> None:
        signature = signature_of(node.unit.node, node.values.graph.types)
        need(gpu_releases(node.operation, signature) & release, f"it has no kernel for {signature}")

    return ProviderConditions(release, frozenset(_kernels()), check, enters_subgraphs=True)


def reads_from_gpu(node: Node, slot: int) -> bool:
    """For a node that the provider has taken."""
    label = node.operation.label
    is_length = label == "com.microsoft.GroupQueryAttention" and slot == 6
    return slot < FIRST_HOST_INPUT.get(label, slot + 1) and not is_length


class Crossing(NamedTuple):
    """A node that reads a value on one device, while the value lies on the other."""

    node: Node
    slot: int
    is_to_gpu: bool


class Placement(NamedTuple):
    """Where the nodes of one graph run, and the copies that it lacks."""

    graph: Graph
    place: str
    types: dict[str, ValueType]
    on_gpu: dict[Node, bool]
    crossings: list[Crossing]
    host_outputs: list[int]  # The outputs of a branch that its If would have to copy to the GPU.


def placements(model: Model, release: Releases) -> Iterator[Placement]:
    """A value that no node of the graph makes lies on the CPU if any node reads it there.

    An If on the GPU copies values to and from its branches out of turn, before the shaders that
    make or clear them have run. So a branch must leave each on its device, and return on the GPU.
    """
    around: dict[Graph, tuple[MutableMapping[str, bool], bool]] = {}
    for graph, place, types in types_seen(model):
        outer, is_branch = around.get(graph, ({}, False))
        signatures = ((node, signature_of(node, types)) for node in graph.nodes)
        on_gpu = {n: bool(gpu_releases(n.operation, kinds) & release) for n, kinds in signatures}
        made = {
            name: on_gpu[node] and node.operation.label not in ("Shape", DOWNLOAD)
            for node in graph.nodes
            for name in node.outputs
        }
        reads = [
            (name, Crossing(node, slot, on_gpu[node] and reads_from_gpu(node, slot)))
            for node in graph.nodes
            for slot, name in enumerate(node.inputs)
            if name and not (name in made and node.operation.label in ("Shape", "Size"))
        ]
        wanted = {name: True for name, _ in reads} | {n: False for n, r in reads if not r.is_to_gpu}
        own = {name: wanted.get(name, False) for name in graph.constant_names if name in outer}
        lies_on_gpu = ChainMap(made, own, *([outer, wanted] if is_branch else [wanted, outer]))
        for node in graph.nodes:
            around |= {a.value: (lies_on_gpu, on_gpu[node]) for a in node.operation.subgraphs}
        crossings = [read for name, read in reads if lies_on_gpu[name] != read.is_to_gpu]
        on_host = [at for at, name in enumerate(graph.outputs) if is_branch and not made.get(name)]
        yield Placement(graph, place, types, on_gpu, crossings, on_host)


def stranded_transposes(
    model: Model, placement: Placement, release: Releases
) -> list[tuple[Node, int]]:
    """The inputs at which the change of layout would leave a Transpose on the wrong device."""
    graph, _, types, on_gpu, *_ = placement
    transpose = Operation("Transpose", (), "", LAST_WITH_TRANSPOSE)

    def is_transposed_on_gpu(name: str) -> bool:
        signature = signature_of(Node(transpose, [name], [name]), types)
        return bool(gpu_releases(transpose, signature) & release)

    moved = {n for n in graph.nodes if on_gpu[n] and schema_at_load(model, n.operation)}
    return list(stranding_reads(graph, on_gpu, moved, is_transposed_on_gpu))


def requantized(graph: Graph) -> Iterator[Node]:
    """The DequantizeLinear nodes behind which the layout pass may put a QuantizeLinear at load.

    It does so at each Transpose that reads one. The GPU lacks that kernel, and gets no copies.
    """
    made = {name: node.operation.label for node in graph.nodes for name in node.outputs}
    moved = {n.inputs[0] for n in graph.nodes if n.operation.label in ("Transpose", "Unsqueeze")}
    constants = set(graph.constant_names)
    for node in graph.nodes:
        if node.operation.label == "DequantizeLinear" and not node.operation.get("block_size"):
            is_weight = node.inputs[0] in constants or made.get(node.inputs[0]) == "Gather"
            if node.outputs[0] in moved or not is_weight:
                yield node


def types_seen(model: Model) -> Iterator[tuple[Graph, str, dict[str, ValueType]]]:
    """Each graph with its place, and the types of its own values and of those around it."""
    types: dict[str, ValueType] = {}
    for graph, place, _ in placed_graphs(model.graph):
        types |= {tensor.name: tensor.type for tensor in graph.initializers} | graph.types
        yield graph, place, types


class Hazard(NamedTuple):
    place: str
    cause: str
    is_silent: bool  # Otherwise the runtime reports an error.


def hazards(model: Model, release: Releases) -> Iterator[Hazard]:
    """Each place at which the model would fail or be wrong in this release of the provider."""
    constants: dict[str, Tensor] = {}
    lacks_transpose = model.opsets.get("", 0) > LAST_WITH_TRANSPOSE
    for placement in placements(model, release):
        constants |= {tensor.name: tensor for tensor in placement.graph.initializers}
        graph, place, types, on_gpu, crossings, host_outputs = placement
        made = {name for node in graph.nodes for name in node.outputs}
        for node, slot, is_to_gpu in crossings:
            here, there = ("GPU", "CPU") if is_to_gpu else ("CPU", "GPU")
            name = node.inputs[slot]
            is_input = name not in made and not place
            lies = "another node reads on the CPU" if is_input else f"lies on the {there}"
            cause = f"it reads {quote(name)} on the {here}, which {lies}, and no node copies it"
            yield Hazard(node_place(place, node), cause, not (is_to_gpu and name in made))
        for node, _ in stranded_transposes(model, placement, release):
            cause = "the change of layout at load may put a Transpose here on the wrong device"
            yield Hazard(node_place(place, node), cause, True)
        for name in (graph.outputs[at] for at in host_outputs):
            yield Hazard(place, f"it returns {quote(name)} on the CPU to an If on the GPU", True)
        for node in filter(on_gpu.get, requantized(graph)):
            cause = "the layout pass may quantise its result again, on the CPU and with no copy"
            yield Hazard(node_place(place, node), cause, True)
        for node in filter(on_gpu.get, graph.nodes):
            for fault in faults_of(node, types, constants):
                yield Hazard(node_place(place, node), f"the kernel {fault.effect}", fault.is_silent)
            if lacks_transpose and schema_at_load(model, node.operation):
                cause = f"it needs a Transpose, which the GPU has up to opset {LAST_WITH_TRANSPOSE}"
                yield Hazard(node_place(place, node), cause, False)
            if isinstance(model, OrtModel) and (lack := _lack_at_load(model, node, types)):
                yield Hazard(node_place(place, node), lack, False)


def guard_key(node: Node, types: dict[str, ValueType]) -> str:
    """The key in the resolver at which an empty entry keeps WebGPU from loading this node."""
    if node.operation.label not in GUARDING or shape_of(types.get(node.inputs[0])) is None:
        return ""
    is_taken = gpu_releases(node.operation, signature_of(node, types)) == KNOWN_RELEASES
    return (NHWC_DOMAIN + node.operation.identifier) * is_taken


def schema_at_load(model: Model, operation: Operation) -> Schema | None:
    """What the provider's change of layout makes of a node. Its versions lag behind ONNX's."""
    label = "Conv" if operation.label == "com.microsoft.FusedConv" else operation.label
    is_moved = f"{NHWC_DOMAIN}.{label}" in _kernels()
    return find_schema(NHWC_DOMAIN, label, model.opsets.get("", 0)) if is_moved else None


def _lack_at_load(model: OrtModel, node: Node, types: dict[str, ValueType]) -> str:
    if model.resolver.get(guard_key(node, types)) == {}:
        return "the file is made to fail here at load, since it would be wrong"
    if (schema := schema_at_load(model, node.operation)) and not any(
        f"{domain}:{schema.name}:{schema.since_version}" in model.resolver
        for domain in ("", NHWC_DOMAIN)
    ):
        becomes = f"it becomes a {schema.name} of version {schema.since_version} at load"
        return f"{becomes}, and the file's kernel type resolver has none"
    return ""
