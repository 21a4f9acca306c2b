"""ort-convert to-ort"""

import os
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ort_convert.cli import options
from ort_convert.cli.destinations import names_folder
from ort_convert.cli.explain import sections
from ort_convert.cli.output import counted, say, show, show_json, size, with_remedy
from ort_convert.cli.progress import following_stages, progress_bar
from ort_convert.cli.tables import LONGEST_FLAGS, print_sections
from ort_convert.errors import listed
from ort_convert.pipeline.options import LEVELS, Options

if TYPE_CHECKING:
    from ort_convert.api.batch.jobs import Job
    from ort_convert.api.batch.updating import Ledger
    from ort_convert.results import Calibration, ProviderEstimate, Report

HELP = "convert ONNX models to optimised .ort files, ready to ship"
LARGE_SUPPLEMENT, LARGE_SHARE = 100_000, 0.1  # A supplement over both limits gets a note.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL_OR_DIR", help="a folder is searched at every depth")
    add("-o", "--output", metavar="OUT", help="a file, or a folder (default: beside each model)")
    options.add_flags(parser, *options.ONLY_FOR_WRITING)
    options.add_conversion(parser)
    add(
        "--jobs", type=options.positive, metavar="N", help="models at a time (default: one per CPU)"
    )
    add("--depfile", metavar="FILE", help="list each output's inputs, for Make, Ninja or CMake")
    add(
        "--update",
        action="store_true",
        help="for a folder: skip what is unchanged, and remove outputs whose source is gone",
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    level = vars(arguments).get("optimize", "cpu")
    if level not in LEVELS and os.path.exists(level):
        # In `--optimize model.onnx`, the flag has taken the path for its value.
        arguments.models.append(level)
        arguments.optimize = "cpu"
    keywords = options.keywords(arguments)
    if not arguments.models:
        arguments.usage_error("name a model or a folder")

    from ort_convert.api.batch.jobs import plan_jobs

    models, output, ledger = arguments.models, arguments.output, None
    if arguments.update:
        from ort_convert.cli.update import open_ledger

        ledger = open_ledger(arguments)
    is_batch = len(models) > 1 or os.path.isdir(models[0])
    if output is None or is_batch or names_folder(output):
        jobs = plan_jobs(models, output, may_be_empty=arguments.update)
    else:
        jobs = [(Path(models[0]), Path(output))]
    known = {job: report for job in jobs if ledger and (report := ledger.unchanged(job))}
    pending = [job for job in jobs if job not in known]
    depfile = None
    if arguments.depfile:
        from ort_convert.cli.depfile import Depfile

        depfile = Depfile(
            arguments.depfile,
            arguments.calibrate,
            arguments.custom_op_library,
            arguments.build_config,
        )
        depfile.check(jobs, known, [ledger.path] if ledger else [])
    removed = 0
    try:
        known |= _convert(pending, jobs, keywords, arguments, ledger)
        for orphan in ledger.remove_orphans(list(map(Path, models))) if ledger else ():
            say(f"removed: {orphan}: its source is gone")
            removed += 1
    finally:
        if ledger:
            ledger.save()
    reports = [known[job] for job in jobs]
    done = [report for report in reports if not report.error]
    if depfile and done:
        depfile.write(reports)
    _print(reports, arguments, is_batch, removed)
    return int(len(done) < len(reports))


def _convert(
    jobs: list["Job"],
    all_jobs: list["Job"],
    keywords: dict[str, Any],
    arguments: Namespace,
    ledger: "Ledger | None",
) -> dict["Job", "Report"]:
    if not jobs:
        return {}
    from ort_convert.api.batch.converting import convert_one, for_jobs
    from ort_convert.api.batch.shared_weights import noting_shared_weights

    checked = for_jobs(Options.of(keywords), all_jobs)
    convert = partial(convert_one, options=checked, with_digest=arguments.json)
    results = (convert(job) for job in jobs)
    if (workers := min(len(jobs), arguments.jobs or os.cpu_count() or 1)) > 1:
        from ort_convert.api.batch.workers import in_processes

        results = in_processes(convert, jobs, workers)
    reports: dict[Job, Report] = {}
    is_one = len(jobs) == 1
    bar = following_stages() if is_one else progress_bar(shows_each_call=True)
    with bar as draw, closing(results):
        for done, job in enumerate(jobs):
            if draw and not is_one:
                draw(f"converting {done + 1}/{len(jobs)}", done / len(jobs))
            report = reports[job] = next(results)
            for warning in report.warnings:
                say(f"warning: {report.source}: {warning}")
            if report.error:
                say(f"error: {report.source}: {report.error}")
            elif ledger:
                ledger.record(report)
    return dict(zip(reports, noting_shared_weights([*reports.values()]), strict=True))


def _print(reports: list["Report"], arguments: Namespace, is_batch: bool, removed: int) -> None:
    written = [report for report in reports if not (report.error or report.unchanged)]
    if arguments.json:
        show_json(reports)
    elif is_batch:
        total = size(sum(report.output_bytes for report in written))
        unchanged = sum(report.unchanged for report in reports)
        updated = f"{unchanged} unchanged, {removed} removed, " * arguments.update
        failed = len(reports) - len(written) - unchanged
        show(f"{counted(len(written), 'model')} converted ({total}), {updated}{failed} failed")
    elif written:
        show(_describe(written[0], arguments.weights))
    for report in () if arguments.json else written:
        if report.provider:
            show(f"{report.destination}: " * is_batch + _describe_provider(report.provider))
        if report.calibration:
            for line in _describe_calibration(report.calibration):
                show(f"{report.destination}: " * is_batch + line)
    if arguments.weights and written and not (arguments.json or arguments.calibrate):
        command = _verify_command(arguments, written[0])
        show(f"The cost in accuracy has not been measured. Measure it: {command}")
    for report in () if arguments.json else written:
        if report.explanation:
            show("")
            print_sections(sections(report, report.explanation), longest=LONGEST_FLAGS)
        elif arguments.explain:
            say(f"note: {report.source} is ORT and keeps its graph, so there is nothing to explain")
    notes = [note for report in written for note in report.notes]
    for note in (*dict.fromkeys(notes), *_notes_on_supplements(written)):
        say(f"note: {note}")


def _verify_command(arguments: Namespace, first: "Report") -> str:
    """A command that verifies what was written: the folder, or else the first model."""
    source, destination = first.source or "", first.destination
    if len(arguments.models) == 1 and os.path.isdir(arguments.models[0]):
        source, destination = arguments.models[0], arguments.output or arguments.models[0]
    elif source.lower().endswith(".ort"):
        source = "SOURCE.onnx"
    paths = (os.path.join(os.curdir, p) if p.startswith("-") else p for p in (source, destination))
    library = arguments.custom_op_library
    flags = ["--inputs", "SAMPLES", *[f"--custom-op-library={library}"] * bool(library)]
    return shlex.join(["ort-convert", "verify", *paths, *flags])


def _describe_provider(found: "ProviderEstimate") -> str:
    share = found.multiply_add_share
    nodes = f"{found.supported_node_count:,} of {counted(found.node_count, 'node')}"
    taken = nodes if share is None else f"{share:.0%} of the work ({nodes})"
    remedy = next((r.remedy for r in found.refusals if r.kind == "shape" and r.remedy), None)
    parts = counted(len(found.partitions), "partition")
    return with_remedy(f"{found.name} takes {taken} in {parts}, by an estimate", remedy)


def _describe_calibration(found: "Calibration") -> Iterator[str]:
    error = "infinite" if found.relative_error is None else f"{found.relative_error:.3g}"
    agreement = "" if found.agreement is None else f", agreement {found.agreement:.1%}"
    samples = counted(found.checked_samples, "sample")
    yield f"Relative error {error}{agreement}, on {samples} that it was not fitted to"
    if left := [layer.name for layer in found.layers if layer.computes_in_float]:
        layers = counted(len(found.layers), "layer")
        yield f"Left in float, {len(left)} of {layers}: {listed(left, most=6)}; --json says why"


def _notes_on_supplements(reports: list["Report"]) -> Iterator[str]:
    large = [
        r
        for r in reports
        if r.supplement_bytes > max(r.output_bytes * LARGE_SHARE, LARGE_SUPPLEMENT)
    ]
    if large:
        spare, whole = sum(r.supplement_bytes for r in large), sum(r.output_bytes for r in large)
        where = large[0].destination if len(large) == 1 else counted(len(large), "file")
        yield (
            f"{size(spare)} of {where} only serves to restore the source; ship with "
            f"--no-supplement, at {size(whole - spare)}"
        )


def _describe(report: "Report", form: str | None) -> str:
    oldest = report.oldest_runtime
    runs = f"ONNX Runtime {oldest} or later" if oldest else "not for the CPU alone"
    way_back = "restores exactly" if report.exact else "no supplement"
    if report.traces_left_out:
        way_back = "restores" if report.exact else way_back
        way_back += f", {counted(report.traces_left_out, 'trace')} left out"
    is_optimized = bool(report.optimizations)
    nodes = f"{counted(report.nodes_before, 'node')} -> {report.nodes_after:,}, " * is_optimized
    sizes = size(report.output_bytes)
    if form:
        before = report.source_bytes + sum(map(os.path.getsize, report.side_files))
        sizes, way_back = f"{size(before)} -> {sizes}", f"lossy {form} weights, {way_back}"
    return f"{report.destination}: {sizes}, {nodes}{runs}, {way_back}"
