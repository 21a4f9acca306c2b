"""Warn of nodes that run in the runtime's wheel here, but not in every build or on every CPU."""

from ort_convert.graph.model import Model
from ort_convert.graph.walk import all_operations, node_place, placed_graphs
from ort_convert.target.operators import minimal_builds

NCHWC_DOMAIN = "com.microsoft.nchwc"


def portability_warnings(model: Model) -> list[str]:
    operations = all_operations(model.graph)
    warnings = []
    if any(operation.domain == NCHWC_DOMAIN for operation in operations):
        warnings.append(
            "The model has NCHWc nodes, whose layout suits only the CPU and the build that wrote "
            "them. Convert the ONNX source again, with `to-ort`."
        )
    suspects = {op for op in operations if op.label in minimal_builds.OPERATORS}
    first_places: dict[str, str] = {}
    for graph, place, _ in placed_graphs(model.graph) if suspects else ():
        for node in graph.nodes:
            if node.operation in suspects and (reason := minimal_builds.full_build_reason(node)):
                first_places.setdefault(reason, node_place(place, node))
    return warnings + [
        f"{place}: the file needs a full build of the runtime, since a minimal one {reason}."
        for reason, place in first_places.items()
    ]
