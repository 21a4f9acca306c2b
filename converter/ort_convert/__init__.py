"""Convert between ONNX and ORT, ONNX Runtime's flatbuffer format: losslessly and reproducibly.

The names in `__all__` are the public interface. They load on first use, so that the command
answers `--help` without waiting for onnx or numpy.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers take this as true, and it saves importing `typing`.
if TYPE_CHECKING:
    from ort_convert.api.batch.converting import convert_all
    from ort_convert.api.configs import required_operators
    from ort_convert.api.convert import dumps, load, loads, strip, to_onnx, to_ort
    from ort_convert.api.examine import inspect, validate, weights
    from ort_convert.api.profile import profile
    from ort_convert.api.verify import diff, verify
    from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError
    from ort_convert.examining.inspecting.summary import Summary
    from ort_convert.findings import (
        Difference,
        Profile,
        RequiredOperators,
        Validation,
        Verification,
    )
    from ort_convert.results import Report

__version__ = "0.3.0"
__all__ = [
    "ConvertError",
    "Difference",
    "InvalidModelError",
    "Profile",
    "Report",
    "RequiredOperators",
    "Summary",
    "UnsupportedModelError",
    "Validation",
    "Verification",
    "convert_all",
    "diff",
    "dumps",
    "inspect",
    "load",
    "loads",
    "profile",
    "required_operators",
    "strip",
    "to_onnx",
    "to_ort",
    "validate",
    "verify",
    "weights",
]
_HOMES = {
    "examining.inspecting.summary": ("Summary",),
    "errors": ("ConvertError", "InvalidModelError", "UnsupportedModelError"),
    "findings": ("Difference", "Profile", "RequiredOperators", "Validation", "Verification"),
    "results": ("Report",),
    "api.batch.converting": ("convert_all",),
    "api.configs": ("required_operators",),
    "api.convert": ("dumps", "load", "loads", "strip", "to_onnx", "to_ort"),
    "api.examine": ("inspect", "validate", "weights"),
    "api.profile": ("profile",),
    "api.verify": ("diff", "verify"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
