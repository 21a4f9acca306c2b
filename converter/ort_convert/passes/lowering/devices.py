"""Make a file right on WebGPU, with copies between the devices; or make WebGPU refuse it."""

from ort_convert.errors import Reporter, UnsupportedModelError
from ort_convert.formats.onnx.numbers import pack_floats
from ort_convert.graph.elements import FLOAT, INT64
from ort_convert.graph.model import Graph, Node, Operation, OrtModel, Tensor
from ort_convert.graph.walk import all_graphs, all_nodes, all_operations, node_place
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.checks.wiring import NHWC_DOMAIN, RUNTIME_DOMAIN, elements_in
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.signatures import as_stored, resolver_entry, signature_of
from ort_convert.target.providers import webgpu
from ort_convert.target.providers.webgpu import DOWNLOAD, KNOWN_RELEASES, UPLOAD
from ort_convert.target.target import Target

GUARD = "ort_convert/not_for_webgpu"
UINT2 = 25  # The first of the element types that came after opset 24.
FIRST_WITH_LAYOUT_PASS = 7  # The provider takes nothing of a model with an older opset.


def add_copies(draft: Draft, target: Target, report: Reporter) -> Releases:
    """Add the copies, and return the releases in which WebGPU takes the target's nodes."""
    if not target.release & KNOWN_RELEASES:
        report(
            UnsupportedModelError(
                f"the kernels of WebGPU are known from release {KNOWN_RELEASES.oldest} on, and a "
                "file must agree with them. Target that release or a later one."
            )
        )
    for node in (n for graph in all_graphs(draft.model.graph) for n in webgpu.requantized(graph)):
        # Only the CPU has the runtime's own operator.
        axis = [a for a in node.operation.attributes if a.name == "axis"]
        node.operation = draft.complete(Operation(node.operation.op_type, axis, RUNTIME_DOMAIN))
    for placement in list(webgpu.placements(draft.model, target.release)):
        if draft.schema("Expand"):
            _stop_transposes(draft, placement, target)
        _upload_outputs(draft, placement)
    root, agreeing, uses_cpu = Editor(draft), KNOWN_RELEASES, False
    editors = {editor.graph: editor for editor in root.walk()}
    for graph, place, types, on_gpu, crossings, _ in webgpu.placements(draft.model, target.release):
        for node in graph.nodes:
            releases = webgpu.gpu_releases(node.operation, signature_of(node, types))
            is_first_to_vary = releases not in (0, KNOWN_RELEASES) and agreeing == KNOWN_RELEASES
            if is_first_to_vary and not target.is_named:
                cause = (
                    f"WebGPU takes this {node.operation.op_type} only from release "
                    f"{releases.oldest} on, so the copies between the devices depend on the "
                    "release. Name your app's with --runtime-version."
                )
                report(UnsupportedModelError(cause, node_place(place, node)))
            agreeing = agreeing & releases if on_gpu[node] else agreeing - releases
        uses_cpu |= not all(on_gpu.values())
        _copy(editors[graph], crossings)
    root.finish()
    for hazard in webgpu.hazards(draft.model, target.release):
        remedy = "Export the model without it, or leave out --provider to run on the CPU."
        report(UnsupportedModelError(f"on WebGPU, {hazard.cause}. {remedy}", hazard.place))
    if uses_cpu:
        draft.warnings.append(
            f"Some nodes run on the CPU. A release of WebGPU after {agreeing.newest} may take "
            "them, and then fail, so convert again when you upgrade."
        )
    return agreeing


def lower_opset(draft: Draft) -> Draft:
    """Go back to opset 24 if that computes the same: in 25, WebGPU has no Transpose or Shape.

    Opset 25 only adds element types, except to Attention. Later opsets do no more to Cast.
    """
    model, last = draft.model, webgpu.LAST_WITH_TRANSPOSE
    nodes = all_nodes(model.graph)
    newer = [n for n in nodes if not n.operation.domain and n.operation.since_version > last]
    needed = {n.operation.label for n in newer if n.operation.since_version > last + 1} - {"Cast"}
    if model.opsets.get("", 0) <= last or needed or max(elements_in(model), default=0) >= UINT2:
        return draft
    if any(node.operation.label == "Attention" for node in newer):
        return draft
    model.opsets[""] = last
    for node in newer:
        schema = draft.schema(node.operation.op_type)
        assert schema
        node.operation = as_stored(node.operation, schema)
    return draft.copy()  # A copy forgets the operations that were completed for the old opset.


def _stop_transposes(draft: Draft, placement: webgpu.Placement, target: Target) -> None:
    """The runtime pushes no Transpose through an Expand, which here changes nothing."""
    graph, stopped = placement.graph, dict[str, str]()
    for node, slot in webgpu.stranded_transposes(draft.model, placement, target.release):
        if (name := node.inputs[slot]) not in stopped:
            stopped[name] = copy = draft.fresh_name(f"{name}/copy")
            sizes = Tensor(draft.fresh_name(f"{name}/sizes"), INT64, (0,), b"")
            expand = Node(draft.complete(Operation("Expand")), [name, sizes.name], [copy])
            graph.nodes.insert(graph.nodes.index(node), expand)
            graph.initializers.append(sizes)
            graph.types |= {copy: graph.types[name], sizes.name: sizes.type}
        node.inputs = [*node.inputs[:slot], stopped[name], *node.inputs[slot + 1 :]]


def _upload_outputs(draft: Draft, placement: webgpu.Placement) -> None:
    graph = placement.graph
    for at in placement.host_outputs:
        name, copy = graph.outputs[at], draft.fresh_name(f"{graph.outputs[at]}/copy")
        graph.nodes.append(Node(draft.complete(Operation(UPLOAD)), [name], [copy]))
        graph.outputs[at], graph.types[copy] = copy, graph.types[name]


def _copy(graph: Editor, crossings: list[webgpu.Crossing]) -> None:
    copies: dict[str, str] = {}
    for node, slot, is_to_gpu in crossings:
        name = node.inputs[slot]
        if name not in copies:
            value_type, tensor = graph.type(name), graph.constant(name)
            assert value_type
            copies[name] = copy = graph.fresh_value(f"{name}/copy", value_type)
            if tensor:  # A second initializer needs no copy node: each is placed at load.
                graph.add_initializer(tensor._replace(name=copy))
            else:
                operation = graph.draft.complete(Operation(UPLOAD if is_to_gpu else DOWNLOAD))
                graph.insert(Node(operation, [name], [copy], index=node.index), before=node)
        graph.set_inputs(node, [*node.inputs[:slot], copies[name], *node.inputs[slot + 1 :]])


def complete_resolver(model: OrtModel) -> None:
    """At load, the provider turns a FusedConv into a Conv, and some nodes into older versions."""
    for operation in all_operations(model.graph):
        if schema := webgpu.schema_at_load(model, operation):
            key = f":{schema.name}:{schema.since_version}"
            model.resolver.setdefault(key, resolver_entry(schema))


def guard(draft: Draft, target: Target) -> str:
    """If WebGPU would be silently wrong: the key in the resolver whose empty entry stops it.

    A model with no node that can carry that gets one, which works on a single number.
    """
    model, releases = draft.model, (KNOWN_RELEASES.first, target.release & KNOWN_RELEASES)
    if model.opsets[""] < FIRST_WITH_LAYOUT_PASS:
        return ""
    if not any(h.is_silent for release in releases for h in webgpu.hazards(model, release)):
        return ""
    for graph, _, types in webgpu.types_seen(model):
        for key in filter(None, (webgpu.guard_key(node, types) for node in graph.nodes)):
            return key
    names = [draft.fresh_name(GUARD) for _ in range(3)]
    # No provider but WebGPU takes so many axes.
    x = Tensor(names[0], FLOAT, (1,) * 6, pack_floats([1]))
    one = Tensor(names[1], FLOAT, (1,), pack_floats([1]))
    operation = draft.complete(Operation("BatchNormalization"))
    node = Node(operation, [x.name, *[one.name] * 4], names[2:], GUARD, len(model.graph.nodes))
    types = {x.name: x.type, one.name: one.type, names[2]: x.type}
    if target.build and not target.build.has(node, Graph([node], types=types)):
        return ""
    model.graph.nodes.append(node)
    model.graph.initializers += [x, one]
    model.graph.types |= types
    return NHWC_DOMAIN + operation.identifier
