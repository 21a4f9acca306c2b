"""The function behind `ops-config`: the operators that a reduced build of the runtime must keep."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ort_convert.api.batch.converting import for_jobs
from ort_convert.errors import InvalidModelError, join_places, naming
from ort_convert.findings import RequiredOperators
from ort_convert.formats.storage.folders import find_models
from ort_convert.formats.storage.formats import MODEL_SUFFIXES, identify, is_model
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.streams.source import StrPath, open_source
from ort_convert.pipeline.encoding import side_paths
from ort_convert.pipeline.options import Options, taking_options
from ort_convert.pipeline.stages import lower
from ort_convert.target.builds.build import ReducedBuild
from ort_convert.target.builds.build_reading import read_as_build
from ort_convert.target.builds.operator_config import OperatorConfig, parse_config
from ort_convert.target.builds.requirements import KernelNeed, config_for_all, needs_of
from ort_convert.target.builds.shortfall import config_shortfall, model_shortfall


@taking_options
def required_operators(
    paths: StrPath | Iterable[StrPath],
    *,
    types: bool = False,
    check: StrPath | None = None,
    **options: Any,
) -> RequiredOperators:
    """Merge what models, folders of models and other configs need into one config.

    An `.onnx` file needs what `to_ort` makes of it with the same options; an `.ort` file, what it
    holds.

    Args:
        types: Limit operators to the element types in use. Types that a config among `paths`
            gives are kept in any case.
        check: The config of an existing build, to hold the needs against, types included. It is
            read as the build reads it: a line at which the build stops is an error.
    """
    files = _files(paths)
    checked = for_jobs(Options.of(options), [(file, file) for file in files if is_model(file)])
    inputs = [_read(path, checked) for path in files]
    missing, warnings = ((), ()) if check is None else _check(check, inputs)
    merged = config_for_all(inputs)
    if not types and not any(isinstance(one, OperatorConfig) and one.types for one in inputs):
        merged.types.clear()
    text = merged.text()
    if check is None and any(isinstance(one, OperatorConfig) for one in inputs):
        warnings = _inherited_faults(text)
    return RequiredOperators(text, missing, warnings)


def model_files(paths: StrPath | Iterable[StrPath]) -> Iterator[Path]:
    """The models among these files and in these folders, and their side files."""
    for path in filter(is_model, _files(paths)):
        yield path
        with open_source(path) as source:
            if identify(source) == "onnx":
                yield from side_paths(source, read_onnx(source).source_map)


def _files(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        files += find_models(Path(given), MODEL_SUFFIXES) if os.path.isdir(given) else [Path(given)]
    return files


def _inherited_faults(text: str) -> tuple[str, ...]:
    """Warnings about mistyped names and types, which pass from an input into the result."""
    try:
        _, faults = read_as_build(text.encode())
    except InvalidModelError as error:
        faults = [str(error)]
    return tuple(join_places("the merged config", fault) for fault in faults)


def _check(
    path: StrPath, inputs: list[OperatorConfig | set[KernelNeed]]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    existing = ReducedBuild(path)
    build, warnings = existing.config, existing.warnings
    missing: list[str] = []
    for needed in inputs:
        if isinstance(needed, OperatorConfig):
            missing += config_shortfall(build, needed)
        else:
            lacks, notes = model_shortfall(build, needed)
            missing += lacks
            warnings += notes
    return tuple(dict.fromkeys(missing)), tuple(dict.fromkeys(warnings))


def _read(path: Path, options: Options) -> OperatorConfig | set[KernelNeed]:
    with naming(path), open_source(path) as source:
        if not is_model(path):
            return parse_config(source.read(0, source.size))
        if identify(source) == "ort":
            return needs_of(read_ort(source).model)
        options = options.for_model(path)
        return needs_of(lower(read_onnx(source).model, options.target(), options).model)
