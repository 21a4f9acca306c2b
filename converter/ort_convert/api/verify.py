"""The functions that prove a conversion: `verify` and `diff`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ort_convert.api.convert import to_onnx
from ort_convert.api.verify_folders import verify_folders
from ort_convert.errors import ConvertError, InvalidModelError, naming
from ort_convert.pipeline.keywords import Keywords, showing_keywords
from ort_convert.pipeline.to_onnx import decode
from ort_convert.results import Difference, Progress, Verification
from ort_convert.runtime import installed_release
from ort_convert.storage.external import SideFiles, holds_ranges
from ort_convert.storage.formats import identify, require_ort
from ort_convert.storage.ort_file import check_plain, read_ort
from ort_convert.streams.payloads import FileRange, all_chunks, same_bytes
from ort_convert.streams.source import Source, StrPath, open_source
from ort_convert.supplement.footer import read_footer
from ort_convert.verifying.verdicts import concluded

if TYPE_CHECKING:
    from typing import Unpack

NO_SUPPLEMENT = Difference(
    "model",
    "the .ort file has no supplement, so its source cannot be restored. Use --run to compare "
    "what the two compute",
)


@showing_keywords
def verify(
    source: StrPath,
    converted: StrPath | None = None,
    *,
    run: bool = False,
    inputs: Mapping[str, Any] | StrPath | None = None,
    tolerance: float | None = None,
    on_progress: Progress | None = None,
    **options: "Unpack[Keywords]",
) -> Verification:
    """Check that an `.ort` file restores to its source. Without one, convert to a temporary file.

    Given two folders, it checks each `.onnx` file against the output that `to-ort` gives it.
    If the runs prove nothing either way, the result is not `ok`, and `unjudged` says why.

    Args:
        run: Also run both in ONNX Runtime and compare their outputs. Needs the `runtime` extra.
            A file without a supplement is then judged by its outputs alone. Without `converted`,
            the model is converted for the installed release.
        inputs: Values to run on, or an `.npz` file of them. The other inputs are made up.
            Implies `run`.
        dims: Sizes for symbolic dimensions of made-up inputs; varied otherwise, unless the `.ort`
            file has fixed them. Without `converted`, it is converted with them. Implies `run`.
        shapes: Whole shapes for inputs, likewise.
        custom_op_library: The library of the model's custom operators.
        tolerance: The largest absolute difference to allow in any output, in place of the
            automatic rule. Implies `run`.
        options: The other options of `to_ort`. Only without `converted`.
        on_progress: Is called with the name of a stage, and the share of it that is done.
    """
    if converted is not None and (asked := conversion_only(options)):
        raise ValueError(f"{', '.join(asked)}: this says how to convert, so leave out `converted`")
    dims, shapes = options.get("dims"), options.get("shapes")
    custom_op_library = options.get("custom_op_library")
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise ConvertError(f"the tolerance is {tolerance}. Give a finite number, 0 or more.")
    if os.path.isdir(source):
        if converted is None or not os.path.isdir(converted) or inputs or dims or shapes:
            raise ConvertError(
                "a folder of sources needs the folder of their outputs, and takes no inputs or "
                "sizes. Verify a single model with those.",
                str(source),
            )
        each = partial(verify, run=run, custom_op_library=custom_op_library, tolerance=tolerance)
        return verify_folders(Path(source), Path(converted), each, on_progress)
    run = run or inputs is not None or bool(dims or shapes) or tolerance is not None
    fired: list[str] = []
    with open_source(source) as original, TemporaryDirectory() as scratch:
        with naming(source):
            if identify(original) == "ort":
                raise InvalidModelError("the file is ORT. Name the ONNX source first, then this.")
            if converted is None:
                converted = Path(scratch, "converted.ort")
                if run and not options.get("runtime_version"):
                    options["runtime_version"] = installed_release()
                fired = _convert(original, converted, options, on_progress)
        restoring = _check_restoring(original, converted, run)
        if not run:
            return restoring
        from ort_convert.pipeline.options import sizing
        from ort_convert.verifying.run_both import run_both

        sizes = sizing(dims, shapes)
        running = run_both(
            original, Path(converted), inputs, sizes, custom_op_library, tolerance, on_progress
        )
    notes = (*restoring.notes, *running.notes)
    if fired and any(output.judged and not output.matches for output in running.outputs):
        rules = ", ".join(fired)
        notes += (f"These rules fired: {rules}. To find one at fault, try --skip-rule NAME.",)
    differences = restoring.differences or running.differences
    return concluded(
        replace(running, identical=restoring.identical, differences=differences, notes=notes)
    )


def conversion_only(options: Keywords) -> list[str]:
    """The options that mean nothing for a file that is converted already."""
    shared = ("custom_op_library", "dims", "shapes")
    return [name for name, value in options.items() if value and name not in shared]


def _convert(
    original: Source, converted: Path, options: Keywords, on_progress: Progress | None
) -> list[str]:
    """Return the rules that have fired, and that can be skipped."""
    from ort_convert.optimizing import RULES
    from ort_convert.pipeline.options import Options
    from ort_convert.pipeline.to_ort import write_ort

    checked = Options.of(options)._replace(on_progress=on_progress)
    fired = write_ort(original, converted, checked).optimizations
    return sorted(name for name in fired if not RULES[name].is_required)


def _check_restoring(original: Source, converted: StrPath, will_run: bool) -> Verification:
    with naming(converted), open_source(converted) as result:
        require_ort(result)
        restorable = read_footer(result) is not None
        identical = restorable and _restores(result, original)
        if not restorable:  # It has to be sound, but need not have a form in ONNX.
            check_plain(result, read_ort(result))
    assert original.path
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    if not restorable and will_run:
        notes = ("The .ort file has no supplement, so only the outputs were compared.",)
    elif not restorable:
        differences = (NO_SUPPLEMENT,)
    elif not identical and not (differences := diff(original.path, converted)):
        notes = ("The models are equal, but their files spell the protobuf differently.",)
    return Verification(not differences, identical, differences, (), notes)


def _restores(result: Source, original: Source) -> bool:
    decoded, find = decode(result, portable=False), SideFiles(original.path)
    return same_bytes(
        all_chunks(decoded.pieces), FileRange(original, 0, original.size).chunks()
    ) and all(holds_ranges(find(stored.location).path, stored) for stored in decoded.side_files)


def diff(a: StrPath, b: StrPath) -> tuple[Difference, ...]:
    """Every difference between two models, each `.onnx` or `.ort`.

    An `.ort` file stands for what `to_onnx` makes of it: its source, if it has a supplement.
    """
    from ort_convert.verifying.difference import compare

    with _as_onnx(a) as (left, left_external), _as_onnx(b) as (right, right_external):
        return tuple(compare(left, right, left_external or right_external))


@contextmanager
def _as_onnx(path: StrPath) -> Iterator[tuple[Source, bool]]:
    """The model as an ONNX file that has been read once, and whether it has external data."""
    from ort_convert.storage.onnx_file import read_onnx

    with ExitStack() as stack:
        source = stack.enter_context(open_source(path))
        with naming(path):
            if identify(source) == "ort":
                scratch = Path(stack.enter_context(TemporaryDirectory()))
                # A name that no side file is likely to have.
                restored = to_onnx(path, scratch / f"{scratch.name}.onnx").destination
                source = stack.enter_context(open_source(restored))
            source_map = read_onnx(source).source_map
            source_map.check_external_data()
        yield source, bool(source_map.external)
