"""The verbs that prove a conversion: `verify` and `diff`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ort_convert.errors import ConvertError, InvalidModelError, naming
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import shape_of
from ort_convert.results import Difference, OutputComparison, Verification
from ort_convert.roads.to_onnx import decode
from ort_convert.runtime import installed_release, runner
from ort_convert.storage.external import SideFiles, holds_ranges
from ort_convert.storage.formats import identify, require_ort
from ort_convert.storage.ort_file import check_plain, read_ort
from ort_convert.streams.payloads import FileRange, all_chunks, same_bytes
from ort_convert.streams.source import Source, StrPath, open_source
from ort_convert.supplement.footer import read_footer
from ort_convert.verbs.convert import Optimization, Platform, to_onnx, to_ort
from ort_convert.verbs.folders import verify_folders

if TYPE_CHECKING:
    from ort_convert.lowering.sizing import Sizing

NO_SUPPLEMENT = Difference(
    "model",
    "the .ort file has no supplement, so its source cannot be restored. Use --run to compare "
    "what the two compute",
)


def verify(
    source: StrPath,
    converted: StrPath | None = None,
    *,
    run: bool = False,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    custom_op_library: StrPath | None = None,
    tolerance: float | None = None,
    optimize: Optimization | None = None,
    target_platform: Platform | None = None,
    skip_rules: str | Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Verification:
    """Check that an `.ort` file restores to its source. Without one, convert to a temporary file.

    Given two folders, it checks each `.onnx` file against the output that `to-ort` gives it.

    Args:
        run: Also run both in ONNX Runtime and compare their outputs. Needs the `runtime` extra.
            A file without a supplement is then judged by its outputs alone. Without `converted`,
            the model is converted for the installed release.
        inputs: Values to run on. The other inputs are made up. Implies `run`.
        dims: Sizes for symbolic dimensions of made-up inputs; varied otherwise, unless the `.ort`
            file has fixed them. Without `converted`, it is converted with them. Implies `run`.
        shapes: Whole shapes for inputs, likewise.
        custom_op_library: The library of the model's custom operators.
        tolerance: The largest absolute difference to allow in any output, in place of the
            automatic rule. Implies `run`.
        optimize: With `target_platform` and `skip_rules`, as in `to_ort`. Only without `converted`.
    """
    if converted is not None and (optimize or target_platform or skip_rules):
        raise ValueError(
            "optimize, target_platform and skip_rules say how to convert, so leave out `converted`"
        )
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
        return verify_folders(Path(source), Path(converted), each)
    run = run or bool(inputs) or bool(dims or shapes) or tolerance is not None
    with open_source(source) as original, TemporaryDirectory() as scratch:
        with naming(source):
            if identify(original) == "ort":
                raise InvalidModelError("the file is ORT. Name the ONNX source first, then this.")
            if converted is None:
                converted = Path(scratch, "converted.ort")
                to_ort(
                    source,
                    converted,
                    runtime_version=installed_release() if run else None,
                    custom_op_library=custom_op_library,
                    optimize=optimize,
                    target_platform=target_platform,
                    skip_rules=skip_rules,
                    dims=dims,
                    shapes=shapes,
                )
        with naming(converted), open_source(converted) as result:
            require_ort(result)
            restorable = read_footer(result) is not None
            identical = restorable and _restores(result, original)
            if not restorable:  # It has to be sound, but need not have a form in ONNX.
                check_plain(result, read_ort(result))
        differences, notes = [], []
        if not restorable and run:
            notes.append("The .ort file has no supplement, so only the outputs were compared.")
        elif not restorable:
            differences = [NO_SUPPLEMENT]
        elif not identical and not (differences := list(diff(source, converted))):
            notes.append("The models are equal, but their files spell the protobuf differently.")
        outputs: list[OutputComparison] = []
        input_sets: list[str] = []
        if run:
            from ort_convert.roads.options import sizing

            outputs, input_sets, remarks = _run_both(
                original,
                Path(converted),
                inputs or {},
                sizing(dims, shapes),
                custom_op_library,
                tolerance,
            )
            notes += remarks
    ok = not differences and all(output.matches for output in outputs)
    return Verification(
        ok, identical, tuple(differences), tuple(outputs), tuple(notes), tuple(input_sets)
    )


def _restores(result: Source, original: Source) -> bool:
    decoded, find = decode(result, portable=False), SideFiles(original.path)
    return same_bytes(
        all_chunks(decoded.pieces), FileRange(original, 0, original.size).chunks()
    ) and all(holds_ranges(find(stored.location).path, stored) for stored in decoded.side_files)


def diff(a: StrPath, b: StrPath) -> tuple[Difference, ...]:
    """Every difference between two models, each `.onnx` or `.ort`.

    An `.ort` file stands for what `to_onnx` makes of it: its source, if it has a supplement.
    """
    from ort_convert.analysis.difference import compare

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


def _run_both(
    original: Source,
    converted: Path,
    inputs: Mapping[str, Any],
    sizes: "Sizing",
    library: StrPath | None,
    tolerance: float | None,
) -> tuple[list[OutputComparison], list[str], list[str]]:
    """The outputs compared, the names of the sets of inputs, and notes."""
    from ort_convert.analysis.arrays import Weights, mapped
    from ort_convert.analysis.jitter import jittered
    from ort_convert.analysis.judging import Judge, References
    from ort_convert.analysis.running import Run, output_steps
    from ort_convert.analysis.steering import is_random
    from ort_convert.analysis.trials import find_trials
    from ort_convert.storage.onnx_file import read_onnx

    def load(path: Path, level: str, data: bytes | None = None, **entries: str) -> Run:
        return runner(path, library, level, data, **{f"session.{k}": v for k, v in entries.items()})

    path = original.path
    assert path
    model = read_onnx(original).model
    with open_source(converted) as file:
        _narrow_inputs(model.graph, sizes, read_ort(file).model.graph)
    source = partial(load, path, load_model_format="ONNX")
    references = References(
        plain=cache(lambda: source("disable")),
        jittered=cache(lambda: source("disable", jittered(path.read_bytes()))),
        fused=cache(lambda: source("all")),
        fused_without_overflow=cache(lambda: source("all", x64quantprecision="1")),
    )
    trials, notes = find_trials(model, inputs, {}, references.plain())
    steps = output_steps(model.graph, Weights(model.graph, original, mapped(path)))
    judge = Judge(references, steps, is_random(model), tolerance)
    result = partial(load, converted, load_model_format="ORT")
    judge.hear(result("disable"), trials, "")
    with naming("with its saved fusions replayed"):
        replaying = result("all", enable_saved_runtime_optimizations="1")
    judge.hear(replaying, trials, " with its saved fusions replayed")
    return [*judge.outputs.values()], [trial.label for trial in trials], [*notes, *judge.notes]


def _narrow_inputs(source: Graph, sizes: "Sizing", converted: Graph) -> None:
    """Make up inputs of the sizes that were asked for, and of those that the file has fixed."""
    from ort_convert.graph.value_types import refined
    from ort_convert.lowering.sizing import fix_sizes
    from ort_convert.operators.shapes.symbols import erased

    fix_sizes(source, sizes)
    for name in source.inputs:
        declared, stored = source.types.get(name), converted.types.get(name)
        if declared and stored and shape_of(stored) != shape_of(declared):
            source.types[name] = refined(refined(erased(declared), erased(stored)), declared)
