"""Which runtime releases can run a model on the CPU, and why the targeted one cannot."""

from ort_convert.checks.target import Target
from ort_convert.checks.wiring import schema_of
from ort_convert.errors import Reporter, UnsupportedModelError, quote
from ort_convert.graph.elements import FIRST_FLOAT8, element_name
from ort_convert.graph.model import Graph, Model, Node, OrtGraph, OrtModel, SavedOptimization
from ort_convert.graph.value_types import TensorType, innermost
from ort_convert.graph.walk import all_graphs, node_place, placed_graphs
from ort_convert.operators.catalogue import (
    RUNTIME_DOMAINS,
    arm_kernels,
    newest_opset,
    operator_version,
    releases_with_element,
    releases_with_opset,
)
from ort_convert.operators.kernel_limits import activation_releases, value_limit
from ort_convert.operators.releases import ALL_RELEASES, Releases
from ort_convert.operators.saved_fusions import CONV_ACTIVATION, replaying_releases
from ort_convert.operators.signatures import (
    Signature,
    kernel_releases,
    resolver_entry,
    schema_faults,
    signature_of,
)
from ort_convert.ort_format.models import FLOAT8_VERSION


def supporting_releases(model: Model, target: Target, report: Reporter) -> Releases:
    """Reports what the target lacks, unless that is allowed."""
    supported = ALL_RELEASES
    runtime = f"ONNX Runtime {target.release.oldest}"

    def refuse(lack: str, releases: Releases, remedy: str, place: str = "") -> None:
        if later := (releases & target.release.and_later()).oldest:
            remedy = f"Target release {later} or later"
        if not target.allow_unsupported:
            cause = f"{runtime} {lack}. {remedy}, or pass --allow-unsupported to write it anyway."
            report(UnsupportedModelError(cause, place))

    for domain, version in model.opsets.items():
        if domain in RUNTIME_DOMAINS:
            supported &= (releases := releases_with_opset(domain, version))
            if not releases & target.release:
                remedy = f"Export for opset {newest_opset(domain, target.release)}"
                refuse(f"lacks opset {version} of {quote(domain or 'ai.onnx')}", releases, remedy)

    if isinstance(model, OrtModel) and model.format_version >= FLOAT8_VERSION:
        supported &= (releases := releases_with_element(element_name(FIRST_FLOAT8)))
        if not releases & target.release:
            refuse(f"lacks format version {model.format_version}", releases, "Convert it again")

    runnable: set[object] = set()
    by_signature: dict[object, Releases] = {}
    elements = set()
    for graph, place, _ in placed_graphs(model.graph):
        types = graph.types.get
        for node in graph.nodes:
            key = (
                node.operation,
                len(node.inputs),
                *map(types, node.inputs),
                *map(types, node.outputs),
            )
            if key in runnable:
                continue
            signature = signature_of(node, graph.types)
            if (node.operation, signature) not in by_signature:
                by_signature[node.operation, signature] = _releases(node, signature, model, target)
            supported &= (releases := by_signature[node.operation, signature])
            if releases & target.release:
                runnable.add(key)
            else:
                lack, remedy = _missing_kernel(node, signature, model, target)
                refuse(lack, releases, remedy, node_place(place, node))
        for record, releases in record_releases(graph):
            supported &= releases
            if not releases & target.release:
                lack = f"cannot replay the saved fusion {quote(record.action)}"
                refuse(lack, releases, "Run `strip`, then `to-ort` with -o, to drop it", place)
        tensors = map(innermost, set(graph.types.values()))
        elements |= {tensor.element for tensor in tensors if isinstance(tensor, TensorType)}

    for name in map(element_name, sorted(elements)):
        supported &= (releases := releases_with_element(name))
        if not releases & target.release:
            refuse(f"lacks the element type {name}", releases, "Export with another type")
    return supported


def needs_arm(model: Model, target: Target) -> bool:
    """Whether a node has a kernel on ARM, in some release, and none in the target on x86."""
    on_x86, on_arm = target._replace(is_arm=False), target._replace(is_arm=True)
    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            if node.operation.identifier in arm_kernels():
                signature = signature_of(node, graph.types)
                everywhere = _releases(node, signature, model, on_x86)
                added = _releases(node, signature, model, on_arm) - everywhere
                if added and not everywhere & target.release:
                    return True
    return False


def record_releases(graph: Graph) -> list[tuple[SavedOptimization, Releases]]:
    """Each saved fusion, with the releases that replay it."""
    if not isinstance(graph, OrtGraph) or not graph.saved_optimizations:
        return []
    nodes = {node.number: node for node in graph.nodes}
    found = []
    for record in graph.saved_optimizations:
        releases = replaying_releases(record)
        if record.optimizer == CONV_ACTIVATION:
            for node in filter(None, map(nodes.get, record.node_indices)):
                releases &= activation_releases(node.operation.op_type)
        found.append((record, releases))
    return found


def _releases(node: Node, signature: Signature, model: Model, target: Target) -> Releases:
    operation = node.operation
    schema = schema_of(operation, target.release)
    if schema is None:
        return ALL_RELEASES  # A custom operator runs wherever its library does.
    stored = model.resolver.get(operation.identifier) if isinstance(model, OrtModel) else None
    entry = stored or resolver_entry(schema)
    limit = value_limit(operation)
    return kernel_releases(operation, signature, entry, target.is_arm) & (
        limit.releases if limit else ALL_RELEASES
    )


def _missing_kernel(
    node: Node, signature: Signature, model: Model, target: Target
) -> tuple[str, str]:
    operation = node.operation
    operator = f"{operation.label} (version {operation.since_version})"
    if _releases(node, signature, model, target._replace(is_arm=True)) & target.release:
        lack = f"has a CPU kernel for {operator} as {signature} only on ARM"
        return lack, "Convert with --target-platform arm"
    kernels = operator_version(operation.domain, operation.op_type, operation.since_version).kernels
    if any(kernel.releases & target.release for kernel in kernels):
        schema, limit = schema_of(operation, target.release), value_limit(operation)
        if limit and not limit.releases & target.release:
            return f"cannot compute {operator} {limit.condition}", "Export it in another form"
        for fault in schema_faults(schema, operation, signature) if schema else ():
            return f"has an earlier form of {operator}, which {fault}", "Export it in that form"
        return f"has no CPU kernel for {operator} as {signature}", "Cast to types that it has"
    return f"has no CPU kernel for {operator}", "Export for another opset or without this operator"
