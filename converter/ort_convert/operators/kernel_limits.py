"""Attribute values that a kernel took only from some release on. No schema tells these."""

from typing import NamedTuple

from ort_convert.graph.model import Operation
from ort_convert.operators.releases import ALL_RELEASES, Releases, releases_from

FIRST_WITH_BITS = {
    "com.microsoft.GatherBlockQuantized": {2: "1.27"},
    "com.microsoft.MatMulNBits": {2: "1.24", 8: "1.23"},
}


class Limit(NamedTuple):
    releases: Releases
    condition: str


def activation_releases(name: str) -> Releases:
    """Those in which FusedConv has this activation, if any has."""
    return releases_from("1.30") if name == "HardSwish" else ALL_RELEASES


def value_limit(operation: Operation) -> Limit | None:
    label = operation.label
    if label == "DFT" and operation.get("inverse") and operation.get("onesided"):
        return Limit(releases_from("1.27"), "with both inverse and onesided")
    if label == "com.microsoft.FusedConv" and operation.get("activation") == "HardSwish":
        return Limit(activation_releases("HardSwish"), "with the activation HardSwish")
    if label in FIRST_WITH_BITS and (bits := operation.get("bits")) in FIRST_WITH_BITS[label]:
        return Limit(releases_from(FIRST_WITH_BITS[label][bits]), f"with {bits} bits")
    return None
