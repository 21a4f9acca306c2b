"""ort-convert to-ort"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import counted, say, show, show_json, size
from ort_convert.cli.progress import counting_models, following_stages

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ort_convert.results import Report
    from ort_convert.verbs.batch import Job

HELP = "convert ONNX models to .ort, or write an .ort file again, aligned"
MOST_WORKERS = 61 if sys.platform == "win32" else sys.maxsize  # Windows waits for no more.
LEVELS = (*options.OWN_LEVELS, "fixed", "runtime")
LARGE_SUPPLEMENT = 0.1  # Of the file.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL_OR_DIR", help="a folder is searched at every depth")
    add("-o", "--output", metavar="OUT", help="a file, or a folder (default: beside each model)")
    add("--no-supplement", action="store_true", help="leave out what restores the source exactly")
    add(
        "--optimize",
        nargs="?",
        const="fixed",
        metavar="LEVEL",
        help="`cpu` for release on the CPU; `standard` keeps standard operators, for other "
        "providers; `fixed` (if no level is named) and `runtime` leave it to onnxruntime",
    )
    options.add_tuning(parser)
    options.add_sizes(parser)
    options.add_target(parser)
    add(
        "--jobs", type=options.positive, metavar="N", help="models at a time (default: one per CPU)"
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.optimize not in (None, *LEVELS):
        # In `--optimize model.onnx`, the flag has taken the path for its value.
        if not os.path.exists(arguments.optimize):
            arguments.usage_error(
                f"--optimize takes cpu, standard, fixed or runtime, not {arguments.optimize!r}"
            )
        arguments.models.append(arguments.optimize)
        arguments.optimize = "fixed"
    if not arguments.models:
        arguments.usage_error("name a model or a folder")

    from ort_convert.roads.options import Options, sizing
    from ort_convert.verbs.batch import run_jobs

    settings = Options(
        supplement=not arguments.no_supplement,
        optimize=arguments.optimize,
        runtime_version=arguments.runtime_version,
        allow_unsupported=arguments.allow_unsupported,
        custom_op_library=arguments.custom_op_library,
        target_platform=arguments.target_platform,
        skip_rules=options.skipped_rules(arguments),
        sizing=sizing(arguments.dims, arguments.shapes),
    )
    jobs = _plan(arguments.models, arguments.output)
    is_batch = len(arguments.models) > 1 or os.path.isdir(arguments.models[0])
    workers = min(len(jobs), arguments.jobs or os.cpu_count() or 1, MOST_WORKERS)
    with ExitStack() as stack:
        pool = stack.enter_context(_pool(workers)) if workers > 1 else None
        advance = stack.enter_context(counting_models(len(jobs)))
        if len(jobs) == 1:
            settings = settings._replace(on_progress=stack.enter_context(following_stages()))

        def on_report(report: "Report") -> None:
            advance()
            for warning in report.warnings:
                say(f"warning: {report.source}: {warning}")
            if report.error:
                say(f"error: {report.source}: {report.error}")

        reports = run_jobs(jobs, settings, pool, on_report, with_digests=arguments.json)
    done = [report for report in reports if not report.error]
    if arguments.json:
        show_json(reports)
    elif is_batch:
        written = size(sum(report.output_bytes for report in done))
        failed = len(reports) - len(done)
        show(f"{counted(len(done), 'model')} converted ({written}), {failed} failed")
    elif done:
        show(_describe(done[0], is_optimized=bool(arguments.optimize)))
    for note in _on_supplements(done) if arguments.optimize else _on_optimizing(done):
        say(f"note: {note}")
    return int(len(done) < len(reports))


def _on_optimizing(reports: list["Report"]) -> Iterator[str]:
    from ort_convert.roads.encoding import QDQ_WARNING

    from_onnx = (report for report in reports if not str(report.source).lower().endswith(".ort"))
    if any(QDQ_WARNING not in report.warnings for report in from_onnx):
        yield "the runtime never optimises a .ort file at load; --optimize cpu may make it faster"


def _on_supplements(reports: list["Report"]) -> Iterator[str]:
    large = [r for r in reports if r.supplement_bytes > r.output_bytes * LARGE_SUPPLEMENT]
    if large:
        spare, whole = sum(r.supplement_bytes for r in large), sum(r.output_bytes for r in large)
        where = large[0].destination if len(large) == 1 else counted(len(large), "file")
        yield (
            f"{size(spare)} of {where} only serves to restore the source; ship with "
            f"--no-supplement, at {size(whole - spare)}"
        )


def _plan(models: list[str], output: str | None) -> list["Job"]:
    from pathlib import Path

    from ort_convert.verbs.batch import plan_jobs

    names_folder = output is None or os.path.isdir(output) or output.endswith(("/", os.sep))
    if (
        output is not None
        and not names_folder
        and len(models) == 1
        and not os.path.isdir(models[0])
    ):
        return [(Path(models[0]), Path(output))]
    return plan_jobs(models, output)


def _describe(report: "Report", is_optimized: bool) -> str:
    oldest = report.oldest_runtime
    runs = f"ONNX Runtime {oldest} or later" if oldest else "not for the CPU alone"
    way_back = "restores exactly" if report.exact else "no supplement"
    nodes = f"{counted(report.nodes_before, 'node')} -> {report.nodes_after:,}, " * is_optimized
    return f"{report.destination}: {size(report.output_bytes)}, {nodes}{runs}, {way_back}"


@contextmanager
def _pool(workers: int) -> Iterator["Executor"]:
    import signal
    from concurrent.futures import ProcessPoolExecutor

    # On Ctrl-C the workers finish the model in hand, and the parent cancels the others.
    pool = ProcessPoolExecutor(
        workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
