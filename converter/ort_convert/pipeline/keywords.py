"""The keywords of a conversion to ORT, which several public functions share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any, Literal, TypedDict, TypeVar

from ort_convert.graph.streams.source import StrPath

Function = TypeVar("Function", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    """What every public function that converts takes. `to_ort` describes each."""

    supplement: bool
    keep_traces: bool
    optimize: Literal["cpu", "standard", "none", "fixed", "runtime"] | None
    weights: Literal["int8", "int4", "float16"] | None
    keep_float: str | Iterable[str]
    runtime_version: str | None
    provider: Literal["coreml", "coreml-neuralnetwork", "nnapi"] | None
    build_config: StrPath | None
    allow_unsupported: bool
    custom_op_library: StrPath | None
    target_platform: Literal["arm", "amd64", "web"] | None
    skip_rules: str | Iterable[str]
    constant_weights: bool
    explain: bool
    dims: Mapping[str, int] | None
    shapes: Mapping[str, Sequence[int]] | None


DEFAULTS: Keywords = {
    "supplement": True,
    "keep_traces": False,
    "optimize": "cpu",
    "weights": None,
    "keep_float": (),
    "runtime_version": None,
    "provider": None,
    "build_config": None,
    "allow_unsupported": False,
    "custom_op_library": None,
    "target_platform": None,
    "skip_rules": (),
    "constant_weights": False,
    "explain": False,
    "dims": None,
    "shapes": None,
}


def showing_keywords(function: Function) -> Function:
    """Let `help` and `inspect.signature` list the keywords in place of `**options`."""
    own = signature(function)
    shared = [Parameter(name, Parameter.KEYWORD_ONLY, default=v) for name, v in DEFAULTS.items()]
    vars(function)["__signature__"] = own.replace(
        parameters=[*[*own.parameters.values()][:-1], *shared]
    )
    return function
