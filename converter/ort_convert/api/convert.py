"""The functions that convert.

Modules that need onnx are imported where they are used, since restoring does not need onnx.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ort_convert.errors import ChangedTensorError, ConvertError
from ort_convert.formats.storage.atomic import check_distinct, staged
from ort_convert.formats.storage.external import stage_side_files
from ort_convert.formats.storage.formats import require_ort
from ort_convert.formats.storage.inputs import ModelInput, open_input
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.formats.supplement.footer import STRIP_REMEDY
from ort_convert.formats.supplement.restore import open_supplement
from ort_convert.graph.streams.payloads import FileRange, joined
from ort_convert.graph.streams.source import Source, StrPath, open_source
from ort_convert.pipeline.options import Options, taking_options
from ort_convert.pipeline.to_onnx import decode
from ort_convert.results import Report

if TYPE_CHECKING:
    from onnx import ModelProto


@taking_options
def to_ort(
    source: "StrPath | ModelProto",
    destination: StrPath | None = None,
    **options: Any,
) -> Report:
    """Write a model as `.ort`: by default beside the source, replacing an older file.

    A source that is `.ort` already is only written again, aligned and reproducible, unless
    `optimize` or sizes are given.
    """
    from ort_convert.pipeline.to_ort import write_ort

    checked = Options.of(options)
    if destination is None:
        if not isinstance(source, str | os.PathLike):
            raise ValueError("a model in memory needs a destination; `dumps` gives bytes instead")
        destination = Path(source).with_suffix(".ort")
    with open_input(source) as opened:
        return write_ort(opened, Path(destination), checked)


@taking_options
def dumps(model: ModelInput, **options: Any) -> bytes:
    """Return the bytes that `to_ort` would write with these options. The model is not modified."""
    from ort_convert.pipeline.to_ort import encode

    with open_input(model) as opened, encode(opened, Options.of(options)) as encoded:
        return joined(encoded.pieces)


def to_onnx(
    source: StrPath,
    destination: StrPath | None = None,
    *,
    portable: bool = False,
    optimized: bool = False,
) -> Report:
    """Write an `.ort` file as ONNX: its exact source if it has a supplement, else an equivalent.

    The default destination is the first of `model.onnx`, `model.restored.onnx`,
    `model.restored.2.onnx` and so on that does not exist.

    Args:
        portable: Rewrite ONNX Runtime's own operators into standard ones.
        optimized: Write the graph that the runtime will run, even if there is a supplement.
    """
    with open_source(source) as opened, staged() as staging:
        target = Path(destination) if destination is not None else unused_name(Path(source))
        check_distinct(target, [Path(source)])
        decoded = decode(opened, portable, optimized)
        if decoded.side_files:
            target.parent.stat()  # Raise if the model's folder is missing, and do not make it.
            stage_side_files(staging, target, decoded.side_files)
        size = staging.write(target, ".onnx", decoded.pieces)
    return Report(
        source=os.fspath(source),
        destination=str(target),
        source_bytes=opened.size,
        output_bytes=size,
        exact=decoded.exact,
        warnings=tuple(decoded.warnings),
        traces_left_out=decoded.traces_left_out,
    )


def loads(
    data: bytes | bytearray | memoryview, *, portable: bool = False, optimized: bool = False
) -> "ModelProto":
    """Return the model in the bytes of an `.ort` file, with any external data inlined."""
    return _parse(Source.of_bytes(bytes(data)), portable, optimized)


def load(path: StrPath, *, portable: bool = False, optimized: bool = False) -> "ModelProto":
    """Return the model in an `.ort` file, with any external data inlined."""
    with open_source(path) as opened:
        return _parse(opened, portable, optimized)


def strip(source: StrPath, destination: StrPath) -> Report:
    """Copy an `.ort` file without its supplement, whole or damaged.

    The report's `warnings` name the weights that have changed since conversion.
    """
    # The source closes first: Windows does not replace an open file.
    with staged() as staging, open_source(source) as opened:
        require_ort(opened)
        target = Path(destination)
        is_in_place = target.exists() and target.samefile(source)
        bare = FileRange(opened, 0, read_ort(opened).bare_length)
        warnings = tuple(_changes(opened)) if bare.length < opened.size else ()
        size = staging.write(target.resolve() if is_in_place else target, ".ort", [bare])
        if is_in_place:
            staging.keep_modes()
    return Report(
        source=os.fspath(source),
        destination=os.fspath(destination),
        source_bytes=opened.size,
        output_bytes=size,
        warnings=warnings,
    )


def _changes(source: Source) -> Iterator[str]:
    """Warnings about changed weights, which nothing can find once the supplement is gone."""
    try:
        supplement = open_supplement(source)
        if not supplement or supplement.version == 1:
            yield "The supplement has no checksums, so the weights were not checked."
    except ChangedTensorError as error:
        yield from (
            f"{place}: its numbers have changed since conversion." for place in error.places
        )
    except ConvertError as error:
        yield error.cause.removesuffix(STRIP_REMEDY).removesuffix(" Or: ").strip()


def _parse(source: Source, portable: bool, optimized: bool) -> "ModelProto":
    from ort_convert.formats.storage.onnx_file import parse_inlining

    decoded = decode(source, portable, optimized)
    return parse_inlining(joined(decoded.pieces), decoded.side_files)


def unused_name(source: Path) -> Path:
    candidate, number = source.with_suffix(".onnx"), 1
    while os.path.lexists(candidate):
        candidate = source.with_suffix(".restored" + f".{number}" * (number > 1) + ".onnx")
        number += 1
    return candidate
