"""Which release brought which operator and opset to the providers.

The oldest release whose source was read is 1.21, so earlier ones are judged as 1.21.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ort_convert.target.operators.releases import Releases, releases_from

# Some of these are missing from the wheels' lists, though the provider takes them.
ADDED_OPERATORS = {
    "coreml": {
        "1.22": "Gather",
        "1.24": "Elu Exp Softplus",
        "1.26": "HardSigmoid Pad com.microsoft.QuickGelu",
        "1.27": "Ceil Cos GatherND Identity Sin Tile com.microsoft.FusedConv",
        "1.28": "And Where",
    },
    "coreml-neuralnetwork": {"1.26": "HardSigmoid", "1.27": "Identity Tile"},
    "nnapi": {},
}
# The providers' source takes these operators, though the wheels' lists omit or misspell them.
UNLISTED_OPERATORS = {
    "coreml": "ArgMax BatchNormalization ReduceMin ReduceProd",
    "coreml-neuralnetwork": "ReduceMean ReduceSum",
    "nnapi": "com.microsoft.QLinearMul",
}
# These limits are CoreML's. NNAPI's are the same up to 1.24, and are taken to be so since.
FIRST_OPSET_LIMIT = 21
RAISED_OPSET_LIMITS = {"1.23": 23, "1.24": 25, "1.28": 27, "1.32": 28}


@cache
def has_reached(release: Releases, version: str) -> bool:
    """Of several releases, the oldest counts."""
    return bool(release.first & releases_from(version))


@cache
def newest_opset(release: Releases) -> int:
    raised = (n for version, n in RAISED_OPSET_LIMITS.items() if has_reached(release, version))
    return max(raised, default=FIRST_OPSET_LIMIT)


@cache
def listed() -> dict[str, Any]:
    """The operators that the newest wheel lists for each provider, and that wheel's release."""
    return dict(json.loads(Path(__file__).with_name("operators.json").read_bytes()))


def operators_at(release: Releases, provider: str) -> frozenset[str]:
    found = frozenset([*listed()[provider], *UNLISTED_OPERATORS[provider].split()])
    for version, names in ADDED_OPERATORS[provider].items():
        added = frozenset(names.split())
        found = found | added if has_reached(release, version) else found - added
    return found
