"""ort-convert to-ort"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from ort_convert.cli import options
from ort_convert.cli.output import counted, say, show, show_json, size

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ort_convert.results import Report
    from ort_convert.verbs.batch import Job

HELP = "convert ONNX models to .ort, or write an .ort file again, aligned"
STYLES = ("cpu", "standard", "fixed", "runtime")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL_OR_DIR", help="a folder is searched at every depth")
    add("-o", "--output", metavar="OUT", help="a file, or a folder (default: beside each model)")
    add("--no-supplement", action="store_true", help="leave out what restores the source exactly")
    add(
        "--optimize",
        nargs="?",
        const="fixed",
        metavar="fixed|runtime",
        help="optimise with onnxruntime first; `runtime` suits NNAPI and CoreML",
    )
    add(
        "--target-platform",
        choices=["arm", "amd64"],
        help="with --optimize: arm allows int8 QDQ fusions",
    )
    options.add_target(parser)
    add(
        "--jobs", type=options.positive, metavar="N", help="models at a time (default: one per CPU)"
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.optimize not in (None, *STYLES):
        # In `--optimize model.onnx`, the flag has taken the path for its value.
        if not os.path.exists(arguments.optimize):
            arguments.usage_error(f"--optimize takes fixed or runtime, not {arguments.optimize!r}")
        arguments.models.append(arguments.optimize)
        arguments.optimize = "fixed"
    if not arguments.models:
        arguments.usage_error("name a model or a folder")

    from ort_convert.roads.to_ort import QDQ_WARNING, Options
    from ort_convert.verbs.batch import run_jobs

    settings = Options(
        supplement=not arguments.no_supplement,
        optimize=arguments.optimize,
        runtime_version=arguments.runtime_version,
        allow_unsupported=arguments.allow_unsupported,
        custom_op_library=arguments.custom_op_library,
        target_platform=arguments.target_platform,
    )
    jobs = _plan(arguments.models, arguments.output)
    is_batch = len(arguments.models) > 1 or os.path.isdir(arguments.models[0])
    workers = min(len(jobs), arguments.jobs or os.cpu_count() or 1)
    with _pool(workers) if workers > 1 else nullcontext() as pool, _progress(len(jobs)) as advance:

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
        show(_describe(done[0]))
    from_onnx = [report for report in done if not str(report.source).lower().endswith(".ort")]
    if not arguments.optimize and any(QDQ_WARNING not in report.warnings for report in from_onnx):
        say("note: the runtime never optimises a .ort file at load; --optimize may make it faster")
    return int(len(done) < len(reports))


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


def _describe(report: "Report") -> str:
    oldest = report.oldest_runtime
    runs = f"ONNX Runtime {oldest} or later" if oldest else "not for the CPU alone"
    way_back = "restores exactly" if report.exact else "no supplement"
    return f"{report.destination}: {size(report.output_bytes)}, {runs}, {way_back}"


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


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if total < 2 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No refresh thread: the workers are forked while the bar is up.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("converting", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
