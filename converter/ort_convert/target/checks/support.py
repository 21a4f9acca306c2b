"""Which runtime releases can run a model on the CPU, and why the targeted one cannot."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ort_convert.errors import Reporter, UnsupportedModelError, quote
from ort_convert.formats.ort.models import FLOAT8_VERSION
from ort_convert.graph.elements import FIRST_FLOAT8, element_name
from ort_convert.graph.model import Graph, Model, Node, OrtModel, Tensor
from ort_convert.graph.value_types import type_name
from ort_convert.graph.walk import node_place, placed_graphs
from ort_convert.target.checks.wiring import elements_in, schema_of
from ort_convert.target.faults import FAULTS_BY_LABEL, faults_of
from ort_convert.target.faults.fault import KernelFault
from ort_convert.target.operators import catalogue, signatures
from ort_convert.target.operators.releases import (
    ALL_RELEASES,
    NEWEST_RELEASE,
    Releases,
    releases_from,
)
from ort_convert.target.operators.saved_fusions import (
    replayed_convolutions,
    replaying_releases,
    saved_fusions,
)
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.typed_node import TypedNode, known_types
from ort_convert.target.target import Target


class KernelFaultError(UnsupportedModelError):
    """The CPU has a kernel for the node, which rejects it or computes it wrongly."""


class ReleaseNeed(NamedTuple):
    """Something that a model asks of the runtime. The texts are for a target that lacks it."""

    releases: Releases  # The releases that meet the need.
    lack: str = ""
    remedy: str = ""
    place: str = ""
    fault: KernelFault | None = None
    lacks_casts: bool = False  # Whether it is a float16 node that the CPU would run in float32.


class ReleaseSupport(NamedTuple):
    releases: Releases  # The releases that run the model, with no gap up to the newest of them.
    warnings: list[str]


def check_support(model: Model, target: Target, report: Reporter) -> ReleaseSupport:
    """Report what the target lacks, unless that is allowed."""
    supported, is_unsure_of_arm = ALL_RELEASES, not target.platform.has_arm_kernels
    warnings: dict[KernelFault | None, str] = {}
    for releases, lack, remedy, place, fault, lacks_casts in _needs(model, target):
        # The node is the model's own, and the app may never meet such a CPU or such inputs.
        is_elsewhere = fault and (not fault.is_certain or (fault.is_on_arm and is_unsure_of_arm))
        if releases & NEWEST_RELEASE or not is_elsewhere:
            supported &= releases
        if releases & target.release:
            if fault and not fault.is_on_arm and (later := target.release.and_later() - releases):
                warnings.setdefault(fault, f"{place}: ONNX Runtime {later.oldest} {lack}.")
            continue
        if later := releases.unbroken() & target.release.and_later():
            remedy = f"Target release {later.oldest} or later"
        cause = f"ONNX Runtime {target.release.oldest} {lack}. {remedy}"
        if lacks_casts and target.provider and target.provider_keeps_float16:
            warnings.setdefault(None, target.provider.float16_warning)
        elif is_elsewhere:
            warnings.setdefault(fault, f"{place}: {cause}.")
        elif not target.allow_unsupported:
            cause += ", or pass --allow-unsupported to write it anyway."
            report((KernelFaultError if fault else UnsupportedModelError)(cause, place))
    return ReleaseSupport(supported.unbroken(), list(warnings.values()))


def lacks_float16_casts(model: Model) -> bool:
    """Whether the file keeps float16 nodes that only a provider can run."""
    return any(need.lacks_casts for need in _needs(model, Target()))


def releases_to_keep(model: Model, target: Target) -> Releases:
    """The releases in which the model must stay right, whatever is rewritten.

    With no release named, these are all that load it now. A node that no release runs is meant for
    another provider, and rules none out.
    """
    if target.is_named:
        return target.release.and_later()
    kept = releases_from(target.provider.oldest_release) if target.provider else ALL_RELEASES
    for need in _needs(model, target):
        if need.releases & target.release and not (need.fault and need.fault.is_silent):
            kept &= need.releases
    return kept.and_later()


def _needs(model: Model, target: Target) -> Iterator[ReleaseNeed]:
    for domain, version in model.opsets.items():
        if domain in catalogue.RUNTIME_DOMAINS:
            lack = f"lacks opset {version} of {quote(domain or 'ai.onnx')}"
            remedy = f"Export for opset {catalogue.newest_opset(domain, target.release)}"
            yield ReleaseNeed(catalogue.releases_with_opset(domain, version), lack, remedy)
    if isinstance(model, OrtModel) and model.format_version >= FLOAT8_VERSION:
        releases = catalogue.releases_with_element(element_name(FIRST_FLOAT8))
        yield ReleaseNeed(
            releases, f"lacks format version {model.format_version}", "Convert it again"
        )
    runnable, lacking = set[object](), set[Node]()
    constants: dict[str, Tensor] = {}
    for graph, place, _ in placed_graphs(model.graph):
        constants |= {tensor.name: tensor for tensor in graph.initializers}
        yield from _kernel_needs(graph, place, model, target, runnable, lacking)
        yield from _fault_needs(graph, place, target, constants, lacking)
        for record in saved_fusions(graph):
            lack = f"cannot replay the saved fusion {quote(record.action)}"
            remedy = "Run `strip`, then `to-ort` with -o, to drop it"
            yield ReleaseNeed(replaying_releases(record), lack, remedy, place)

    for name in map(element_name, sorted(elements_in(model))):
        lack = f"lacks the element type {name}"
        yield ReleaseNeed(catalogue.releases_with_element(name), lack, "Export with another type")


def _kernel_needs(
    graph: Graph,
    place: str,
    model: Model,
    target: Target,
    runnable: set[object],
    lacking: set[Node],
) -> Iterator[ReleaseNeed]:
    """Nodes that run share one need for each kind. Any other gets its own, and joins `lacking`."""
    name_of = {name: type_name(found) for name, found in graph.types.items()}.get
    for node in graph.nodes:
        kind = (node.operation, *map(name_of, node.inputs), "->", *map(name_of, node.outputs))
        if kind in runnable:
            continue
        signature = signatures.signature_of(node, graph.types)
        if (releases := _releases(node, signature, model, target)) & target.release:
            runnable.add(kind)
            yield ReleaseNeed(releases)
        else:
            lacking.add(node)
            lack, remedy = _missing_kernel(node, signature, model, target)
            widened = _releases(node, signature.widened(), model, target) & target.release
            lacks_casts = bool(widened) and not place
            where = node_place(place, node)
            yield ReleaseNeed(releases, lack, remedy, where, lacks_casts=lacks_casts)


def _fault_needs(
    graph: Graph, place: str, target: Target, constants: Mapping[str, Tensor], lacking: set[Node]
) -> Iterator[ReleaseNeed]:
    """Only nodes that have a kernel are checked, as others may have attributes of any kind."""
    suspects = (node for node in graph.nodes if node.operation.label in FAULTS_BY_LABEL)
    written = ((node, node.operation) for node in suspects)
    replayed = ((conv, fused) for _, conv, fused in replayed_convolutions(graph))
    types = known_types(graph)
    for node, operation in (*written, *replayed):
        if node in lacking:
            continue
        typed = TypedNode.of(operation, node.inputs, types.get, constants.get, node.outputs)
        for fault in faults_of(typed, target.platform):
            if not fault.binds_only_rules:
                where = " on some ARM processors" * fault.is_on_arm
                where += " for some inputs" * (not fault.is_certain)
                operator = f"{operation.label} (version {operation.since_version})"
                yield ReleaseNeed(
                    ALL_RELEASES - fault.releases,
                    f"cannot compute {operator} {fault.condition}{where}",
                    fault.remedy,
                    node_place(place, node),
                    fault,
                )


def _releases(node: Node, signature: Signature, model: Model, target: Target) -> Releases:
    operation = node.operation
    schema = schema_of(operation, target.release)
    if schema is None:
        return ALL_RELEASES  # A custom operator runs wherever its library does.
    stored = model.resolver.get(operation.identifier) if isinstance(model, OrtModel) else None
    entry = stored or signatures.resolver_entry(schema)
    return signatures.kernel_releases(operation, signature, entry, target.platform.has_arm_kernels)


def _missing_kernel(
    node: Node, signature: Signature, model: Model, target: Target
) -> tuple[str, str]:
    operation = node.operation
    operator = f"{operation.label} (version {operation.since_version})"
    with_arm = target._replace(platform=target.platform._replace(has_arm_kernels=True))
    if _releases(node, signature, model, with_arm) & target.release:
        lack = f"has a CPU kernel for {operator} as {signature} only on ARM"
        return lack, "Convert with --target-platform arm"
    if catalogue.releases_with_kernel(operation) & target.release:
        schema = schema_of(operation, target.release)
        for fault in signatures.schema_faults(schema, operation, signature) if schema else ():
            return f"has an earlier form of {operator}, which {fault}", "Export it in that form"
        return f"has no CPU kernel for {operator} as {signature}", "Cast to types that it has"
    return f"has no CPU kernel for {operator}", "Export for another opset or without this operator"
