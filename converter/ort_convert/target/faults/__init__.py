"""Where a release has a kernel for a node, and yet fails on it or computes it wrongly.

No schema tells of these faults. The rules, `oldest_runtime` and `validate` all read this one table.
"""

from ort_convert.target.facts import ANY_PLATFORM, Platform
from ort_convert.target.faults.fault import FOR_SOME_INPUTS, KernelFault
from ort_convert.target.faults.runtime_operators import RUNTIME_FAULTS
from ort_convert.target.faults.standard_operators import STANDARD_FAULTS
from ort_convert.target.faults.windows import WINDOW_FAULTS
from ort_convert.target.operators.labels import labels_in
from ort_convert.target.operators.typed_node import TypedNode

FAULTS_BY_LABEL: dict[str, list[KernelFault]] = {}
for _fault in (*STANDARD_FAULTS, *WINDOW_FAULTS, *RUNTIME_FAULTS):
    for _label in labels_in(_fault.labels):
        FAULTS_BY_LABEL.setdefault(_label, []).append(_fault)


def faults_of(node: TypedNode, platform: Platform = ANY_PLATFORM) -> list[KernelFault]:
    return [
        fault._replace(is_certain=False) if verdict is FOR_SOME_INPUTS else fault
        for fault in FAULTS_BY_LABEL.get(node.operation.label, ())
        if (platform.may_have_arm_faults or not fault.is_on_arm)
        and (verdict := fault.applies(node))
    ]
