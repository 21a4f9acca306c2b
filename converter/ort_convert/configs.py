"""The verb behind `ops-config`: the operators that a reduced build of the runtime must keep."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ort_convert.analysis.operator_config import OperatorConfig, parse_config
from ort_convert.analysis.requirements import merge, missing_from, needs_of
from ort_convert.encoding import Options
from ort_convert.errors import naming
from ort_convert.lowering import lower
from ort_convert.source import StrPath, open_source
from ort_convert.storage.folders import find_models
from ort_convert.storage.formats import identify
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort

MODEL_SUFFIXES = (".onnx", ".ort")


@dataclass(frozen=True)
class RequiredOperators:
    """What `required_operators` finds."""

    config: str
    """The text of the config, for the runtime's `build.py --include_ops_by_config`."""
    missing: tuple[str, ...] = ()
    """With `check`: each operator or type that is needed and that build lacks."""

    def __str__(self) -> str:
        return self.config


def required_operators(
    paths: StrPath | Iterable[StrPath],
    *,
    types: bool = False,
    check: StrPath | None = None,
    runtime_version: str | None = None,
    allow_unsupported: bool = False,
    custom_op_library: StrPath | None = None,
) -> RequiredOperators:
    """Merge what models, folders of models and other configs need into one config.

    An `.onnx` file needs what `to_ort` makes of it with the same last three options.

    Args:
        types: Limit operators to the element types in use. Types that a config among `paths`
            gives are kept in any case.
        check: The config of an existing build, to hold the needs against, types included.
    """
    options = Options(
        runtime_version=runtime_version,
        allow_unsupported=allow_unsupported,
        custom_op_library=custom_op_library,
    )
    configs = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        files = find_models(Path(given), MODEL_SUFFIXES) if os.path.isdir(given) else [Path(given)]
        configs += [(path, _read(path, options)) for path in files]
    missing: Iterable[str] = ()
    if check is not None:
        with naming(check):
            build = parse_config(Path(check).read_bytes(), last_types_win=True)
        missing = [lack for _, config in configs for lack in missing_from(build, config)]
    merged = merge([config for _, config in configs])
    if not types and not any(config.types for path, config in configs if not is_model(path)):
        merged.types.clear()
    return RequiredOperators(merged.text(), tuple(dict.fromkeys(missing)))


def is_model(path: Path) -> bool:
    if path.suffix.lower() in MODEL_SUFFIXES:
        return True
    with open(path, "rb") as file:
        head = file.read(8)
    return head[4:] == b"ORTM" or head[:1] == b"\x08"


def _read(path: Path, options: Options) -> OperatorConfig:
    with naming(path), open_source(path) as source:
        if not is_model(path):
            return parse_config(source.read(0, source.size))
        if identify(source) == "ort":
            return needs_of(read_ort(source).model)
        return needs_of(lower(read_onnx(source)[0], options.target()).model)
