"""Convert between ONNX and ORT, ONNX Runtime's flatbuffer format: losslessly and reproducibly.

The names in `__all__` are the public interface. They load on first use, so that the command
answers `--help` without waiting for onnx or numpy.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers take this as true, and it saves importing `typing`.
if TYPE_CHECKING:
    from ort_convert.analysis.summary import Summary
    from ort_convert.batch import convert_all
    from ort_convert.configs import RequiredOperators, required_operators
    from ort_convert.convert import dumps, load, loads, to_onnx, to_ort
    from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError
    from ort_convert.examine import inspect, validate, weights
    from ort_convert.findings import Difference, Validation, Verification
    from ort_convert.report import Report
    from ort_convert.verification import diff, verify

__version__ = "0.1.0"
__all__ = [
    "ConvertError",
    "Difference",
    "InvalidModelError",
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
    "required_operators",
    "to_onnx",
    "to_ort",
    "validate",
    "verify",
    "weights",
]
_HOMES = {
    "analysis.summary": ("Summary",),
    "batch": ("convert_all",),
    "configs": ("RequiredOperators", "required_operators"),
    "convert": ("dumps", "load", "loads", "to_onnx", "to_ort"),
    "errors": ("ConvertError", "InvalidModelError", "UnsupportedModelError"),
    "examine": ("inspect", "validate", "weights"),
    "findings": ("Difference", "Validation", "Verification"),
    "report": ("Report",),
    "verification": ("diff", "verify"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
