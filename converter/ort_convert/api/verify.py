"""The functions that prove a conversion: `verify` and `diff`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ort_convert.api.convert import to_onnx
from ort_convert.api.verify_folders import verify_folders
from ort_convert.errors import ChangedTensorError, ConvertError, InvalidModelError, naming, quote
from ort_convert.examining.verifying.verdicts import concluded, has_wrong_output
from ort_convert.findings import Difference, Verification
from ort_convert.formats.storage.external import SideFiles, holds_ranges
from ort_convert.formats.storage.formats import identify, require_ort
from ort_convert.formats.storage.ort_file import check_not_cut_off, read_ort
from ort_convert.formats.supplement.footer import read_footer
from ort_convert.formats.supplement.restore import Supplement
from ort_convert.graph.model import SHRUNK_TO
from ort_convert.graph.streams.payloads import FileRange, all_chunks, same_bytes
from ort_convert.graph.streams.progress import Progress, listening
from ort_convert.graph.streams.source import Source, StrPath, open_source
from ort_convert.pipeline.options import Options, taking_options
from ort_convert.running.session import installed_release
from ort_convert.target.facts import WITH_PLUGIN
from ort_convert.target.operators.releases import RELEASES

RUN_OPTIONS = ("custom_op_library", "dims", "shapes")  # These also apply to a converted file.
ONLY_OUTPUTS = "The .ort file has no supplement, so only the outputs were compared."
NOT_RUN = "The file was not run, since a wrongly placed value can crash the provider."
NO_SUPPLEMENT = Difference(
    "model",
    "the .ort file has no supplement, so its source cannot be restored. Use --run to compare "
    "what the two compute",
)


@taking_options
def verify(
    source: StrPath,
    converted: StrPath | None = None,
    *,
    run: bool = False,
    inputs: Mapping[str, Any] | StrPath | None = None,
    tolerance: float | None = None,
    max_error: float | None = None,
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    outputs: str | Iterable[str] = (),
    locate: bool = False,
    on_progress: Progress | None = None,
    **options: Any,
) -> Verification:
    """Check that an `.ort` file restores to its source. Without one, convert to a temporary file.

    Given two folders, it checks each `.onnx` file against the output that `to-ort` gives it.
    If the runs prove nothing either way, the result is not `ok`, and `unjudged` says why.

    Args:
        run: Also run both in ONNX Runtime and compare their outputs. Needs the `runtime` extra.
            A file without a supplement is then judged by its outputs alone. Without `converted`,
            a model whose file the installed release could not run is converted for that release.
            A file with smaller weights is always run, and is judged only on `inputs`.
        inputs: Values to run on, an `.npz` file of them, or a folder of such files or of ONNX's
            `test_data_set_*` folders. The other inputs are made up. Implies `run`. For a
            folder of models, a folder with `NAME/` or `NAME.npz` for each `NAME.onnx`.
        dims: Sizes for symbolic dimensions of made-up inputs; varied otherwise, unless the `.ort`
            file has fixed them. Without `converted`, it is converted with them. Implies `run`.
        shapes: Whole shapes for inputs, likewise.
        custom_op_library: The library of the model's custom operators.
        provider: With "webgpu", check the `.ort` file as `validate` does for that provider, and
            then run it there. Needs the `webgpu` extra. Implies `run`.
        tolerance: The largest absolute difference to allow in any output, in place of the
            automatic rule. Implies `run`.
        max_error: Judge by accuracy instead: the largest relative error of any output, over all
            samples. Implies `run`, as do the next four. Without a limit, a file with smaller
            weights is `ok` up to 0.1, and unjudged above.
        min_cosine: Likewise, the least cosine similarity of any float output on any sample.
        min_agreement: Likewise, the least share of labels or top choices that stay the same.
        outputs: Judge only the outputs that match these patterns, in which `*` is any text.
        locate: Find the node at which a difference begins. For a file with smaller weights, rank
            the layers by the error that they add.
        options: The other options of `to_ort`. Only without `converted`.
        on_progress: Is called with the name of a stage, and the share of it that is done.
    """
    if converted is not None and (asked := conversion_only(options)):
        raise ValueError(f"{', '.join(asked)}: this says how to convert, so leave out `converted`")
    dims, shapes = options.get("dims"), options.get("shapes")
    library = options.get("custom_op_library")
    for name, most in (("the tolerance", tolerance), ("max_error", max_error)):
        if most is not None and not 0 <= most < float("inf"):
            raise ConvertError(f"{name} is {most}. Give a finite number, 0 or more.")
    for name, least in (("min_cosine", min_cosine), ("min_agreement", min_agreement)):
        if least is not None and not 0 <= least <= 1:
            raise ConvertError(f"{name} is {least}. Give a number from 0 to 1.")
    limits: dict[str, Any] = {
        "tolerance": tolerance,
        "max_error": max_error,
        "min_cosine": min_cosine,
        "min_agreement": min_agreement,
    }
    patterns = [outputs] if isinstance(outputs, str) else list(outputs)
    if options.get("calibrate") is not None:  # The file is made for the limit that it is held to.
        options |= {"max_error": max_error, "outputs": patterns}
    provider = options["provider"] if options.get("provider") in WITH_PLUGIN else None
    run = run or locate or bool(dims or shapes or patterns or provider)
    run = run or any(given is not None for given in (inputs, *limits.values()))
    if os.path.isdir(source):
        if converted is None or not os.path.isdir(converted) or dims or shapes or locate:
            raise ConvertError(
                "a folder of sources needs the folder of their outputs, and takes no sizes or "
                "--locate. Verify a single model with those.",
                str(source),
            )
        each = partial(verify, run=run, custom_op_library=library, provider=provider, **limits)
        return verify_folders(Path(source), Path(converted), inputs, patterns, each, on_progress)
    fired: list[str] = []
    used = None
    with listening(on_progress), open_source(source) as original, TemporaryDirectory() as scratch:
        with naming(source):
            if identify(original) == "ort":
                raise InvalidModelError("the file is ORT. Name the ONNX source first, then this.")
            if converted is None:
                converted = Path(scratch, "converted.ort")
                fired, used = _convert(original, converted, options, run)
        restoring = _check_restoring(original, converted, run)
        if not (run or restoring.by_accuracy):
            return restoring
        from ort_convert.examining.verifying.comparing import compare_runs
        from ort_convert.examining.verifying.gating import AccuracyLimits
        from ort_convert.examining.verifying.pair import ModelPair

        with open_source(converted) as file:
            settings = used or Options.of({n: options.get(n) for n in (*RUN_OPTIONS, "provider")})
            if provider and (problems := _problems_on_provider(file, provider)):
                differences = tuple(dict.fromkeys(restoring.differences + problems))
                return Verification(False, restoring.identical, differences, (), (NOT_RUN,))
            pair = ModelPair(original, file, settings, options_made_file=used is not None)
            running = compare_runs(pair, inputs, AccuracyLimits(**limits), patterns, locate)
    notes = (*restoring.notes, *running.notes)
    if fired and has_wrong_output(running) and not (running.location or running.by_accuracy):
        rules = ", ".join(fired)
        notes += (
            f"These rules fired: {rules}. To find one at fault, try --locate, or --skip-rule NAME.",
        )
    differences = restoring.differences or running.differences
    return concluded(
        replace(running, identical=restoring.identical, differences=differences, notes=notes)
    )


def conversion_only(options: dict[str, Any]) -> list[str]:
    """The options that mean nothing for a file that is converted already."""
    allowed = (*RUN_OPTIONS, "provider") if options.get("provider") in WITH_PLUGIN else RUN_OPTIONS
    return [name for name, value in options.items() if value and name not in allowed]


def _problems_on_provider(file: Source, provider: str) -> tuple[Difference, ...]:
    """What `validate` finds in the installed release. Only the provider needs the kernels."""
    from ort_convert.examining.inspecting.validation import validate_source

    options = Options(
        provider=provider, runtime_version=installed_release(), allow_unsupported=True
    )
    return tuple(Difference(p.place, p.message) for p in validate_source(file, options).problems)


def _convert(
    original: Source, converted: Path, options: dict[str, Any], will_run: bool
) -> "tuple[list[str], Options]":
    """Return the rules that have fired and can be skipped, and the options that were used."""
    from ort_convert.passes.optimizing import RULES
    from ort_convert.pipeline.to_ort import write_ort

    checked = Options.of(options)
    report = write_ort(original, converted, checked)
    if will_run and not checked.runtime_version and (installed := installed_release()):
        oldest = report.oldest_runtime
        if oldest and RELEASES.index(oldest) > RELEASES.index(installed):
            checked = checked._replace(runtime_version=installed)
            report = write_ort(original, converted, checked)
    fired = report.optimizations
    return sorted(name for name in fired if not RULES[name].is_required), checked


def _check_restoring(original: Source, converted: StrPath, will_run: bool) -> Verification:
    from ort_convert.formats.onnx.traces import without_traces

    with naming(converted), open_source(converted) as result:
        require_ort(result)
        if (footer := read_footer(result)) is None:
            check_not_cut_off(result, stored := read_ort(result))
            if SHRUNK_TO in dict(stored.model.metadata):  # Only a run can check a lossy file.
                return Verification(True, False, (), (), (), by_accuracy=True)
            if will_run:
                return Verification(True, False, (), (), (ONLY_OUTPUTS,))
            return Verification(False, False, (NO_SUPPLEMENT,), (), ())
        try:
            supplement = Supplement(result, footer)
        except ChangedTensorError as error:
            return Verification(False, False, (Difference(error.place, error.cause),), (), ())
        notes = list(_on_unchecked(supplement.unchecked_tensors()))
        if traces := supplement.traces_left_out:
            original, _ = without_traces(original)
        is_same = _restores(supplement, original)
    assert original.path
    differences = () if is_same else diff(original.path, converted)
    if not is_same and not differences:
        notes.append("The models are equal, but their files spell the protobuf differently.")
    if traces and not differences:
        notes.append(f"The models are equal but for the traces that were left out: {traces:,}.")
    return Verification(not differences, is_same and not traces, differences, (), tuple(notes))


def _on_unchecked(names: list[str]) -> Iterator[str]:
    if names:
        yield (
            "A supplement of version 1 has no checksums, so these converted weights were "
            f"not checked: {', '.join(map(quote, names))}. Add --run, or convert again."
        )


def _restores(supplement: Supplement, original: Source) -> bool:
    find = SideFiles(original.path)
    return same_bytes(
        all_chunks(supplement.pieces()), FileRange(original, 0, original.size).chunks()
    ) and all(holds_ranges(find(stored.location).path, stored) for stored in supplement.side_files)


def diff(a: StrPath, b: StrPath) -> tuple[Difference, ...]:
    """Every difference between two models, each `.onnx` or `.ort`.

    An `.ort` file stands for what `to_onnx` makes of it: its source, if it has a supplement.
    Stack traces do not count if one of the two has left them out.
    """
    from ort_convert.examining.verifying.difference import compare
    from ort_convert.formats.onnx.traces import without_traces

    try:
        with _as_onnx(a) as left, _as_onnx(b) as right:
            first, second = left.source, right.source
            if left.lacks_traces or right.lacks_traces:
                first, second = without_traces(first)[0], without_traces(second)[0]
            is_external = left.has_external_data or right.has_external_data
            return tuple(compare(first, second, is_external))
    except ChangedTensorError as error:
        return (Difference(error.place, error.cause),)


class _DiffSide(NamedTuple):
    source: Source
    has_external_data: bool
    lacks_traces: bool


@contextmanager
def _as_onnx(path: StrPath) -> Iterator[_DiffSide]:
    """The model as an ONNX file that has been read once."""
    from ort_convert.formats.storage.onnx_file import read_onnx

    with ExitStack() as stack:
        source, traces = stack.enter_context(open_source(path)), 0
        with naming(path):
            if identify(source) == "ort":
                scratch = Path(stack.enter_context(TemporaryDirectory()))
                # The folder's random name is one that no side file is likely to have.
                restored = to_onnx(path, scratch / f"{scratch.name}.onnx")
                source = stack.enter_context(open_source(restored.destination))
                traces = restored.traces_left_out
            source_map = read_onnx(source).source_map
            source_map.check_external_data()
        yield _DiffSide(source, bool(source_map.external), traces > 0)
