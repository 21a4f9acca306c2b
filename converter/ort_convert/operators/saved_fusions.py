"""Which releases can replay a saved fusion. One that cannot refuses the whole file."""

from ort_convert.graph.model import SavedOptimization
from ort_convert.operators.catalogue import operator_version
from ort_convert.operators.releases import ALL_RELEASES, NO_RELEASES, Releases, releases_from

QDQ, CONV_ACTIVATION = "QDQSelectorActionTransformer", "ConvActivationFusion"
FROM_THE_START = "drop dropDQ dropSplitQDQ 1DQ 2DQ *DQ Conv Gemm MatMul Where"
# Found by loading a record of each action in every wheel. A release skips the records of an
# optimiser that it does not run at load.
ACTIONS = {
    QDQ: {
        **dict.fromkeys(FROM_THE_START.split(), ALL_RELEASES),
        "drop_no_int16_support": releases_from("1.17"),
        "drop_no_int16_support_and_positive_scale": releases_from("1.19"),
        "DQMatMulToMatMulNBits": releases_from("1.19"),
        "1DQ_CPU": releases_from("1.24"),
        "1DQ_CPU_Softmax": releases_from("1.32"),
        "DQMatMulToMatMulNBits_A16": releases_from("1.32"),
    },
    CONV_ACTIVATION: {"ConvAct": ALL_RELEASES, "ConvAddRelu": ALL_RELEASES - releases_from("1.20")},
    "MatMulNBitsFusion": {"FuseBias": ALL_RELEASES},
}
# The runtime saves these without the node that they make, and then fails on that at load.
SAVED_WITHOUT_RESULT = {"MatMul", "dropSplitQDQ"}


def replaying_releases(record: SavedOptimization) -> Releases:
    if record.optimizer not in ACTIONS:
        return ALL_RELEASES
    if record.action in SAVED_WITHOUT_RESULT and not record.produced:
        return NO_RELEASES
    releases = ACTIONS[record.optimizer].get(record.action, NO_RELEASES)
    for identifier in record.produced:
        releases &= _releases_with_kernel(identifier)
    return releases


def _releases_with_kernel(identifier: str) -> Releases:
    domain, _, rest = identifier.partition(":")
    name, _, version = rest.rpartition(":")
    releases = NO_RELEASES
    if version.isascii() and version.isdigit() and len(version) < 10:
        for kernel in operator_version(domain, name, int(version)).kernels:
            releases |= kernel.releases
    return releases
