"""Convert many models, going on past those that fail."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ort_convert.api.batch.jobs import Job, plan_jobs
from ort_convert.api.batch.shared_sizes import for_all
from ort_convert.errors import ConvertError, describe_error
from ort_convert.graph.streams.payloads import FileRange
from ort_convert.graph.streams.source import StrPath, open_source
from ort_convert.pipeline.options import Options, taking_options
from ort_convert.pipeline.to_ort import write_ort
from ort_convert.results import Report

if TYPE_CHECKING:
    from concurrent.futures import Executor


@taking_options
def convert_all(
    sources: StrPath | Iterable[StrPath],
    *,
    output_dir: StrPath | None = None,
    executor: "Executor | None" = None,
    on_report: Callable[[Report], None] | None = None,
    **options: Any,
) -> list[Report]:
    """Run `to_ort` on files, and on the `.onnx` files in folders. Return one report for each.

    A model that fails has its reason in `Report.error`. Two sources that would share an output
    raise `ConvertError` before any work.

    Args:
        output_dir: Where the outputs go, each folder's tree kept. By default, beside the sources.
        executor: Runs the conversions; its workers must see the same files. By default they run
            here, one by one.
        on_report: Called with each report as it comes in.
    """
    checked = Options.of(options)
    jobs = plan_jobs([sources] if isinstance(sources, str | os.PathLike) else sources, output_dir)
    return run_jobs(jobs, checked, executor, on_report, with_digests=True)


def run_jobs(
    jobs: list[Job],
    options: Options,
    executor: "Executor | int | None",
    on_report: Callable[[Report], None] | None,
    with_digests: bool,
) -> list[Report]:
    """In place of an executor, a number starts so many processes."""
    options.target()  # A missing library is the caller's mistake, not each model's.
    if not options.sizing.is_shared:
        options = for_all(options, [source for source, _ in jobs])
    if executor is None:
        results: Generator[Report, None, None] = (
            convert_one(job, options, with_digests) for job in jobs
        )
    elif isinstance(executor, int):
        from ort_convert.api.batch.workers import in_processes

        results = in_processes(
            partial(convert_one, options=options, with_digest=with_digests), jobs, executor
        )
    else:
        results = _on_executor(executor, jobs, options, with_digests)
    reports = []
    with closing(results):
        for report in results:
            reports.append(report)
            if on_report:
                on_report(report)
    return reports


def _on_executor(
    executor: "Executor", jobs: list[Job], options: Options, with_digests: bool
) -> Generator[Report, None, None]:
    # Workers may have another working directory. And Dask takes equal calls for one task.
    token = os.urandom(8)
    if options.build_config:
        options = options._replace(build_config=os.path.abspath(options.build_config))
    if options.custom_op_library:
        options = options._replace(custom_op_library=os.path.abspath(options.custom_op_library))
    futures = [
        executor.submit(convert_one, (a.absolute(), b.absolute()), options, with_digests, token)
        for a, b in jobs
    ]
    try:
        for (source, destination), future in zip(jobs, futures, strict=True):
            paths: dict[str, Any] = {"source": str(source), "destination": str(destination)}
            try:
                yield replace(future.result(), **paths)
            except Exception as error:  # A worker died, or met a fault of ours: the others go on.
                yield Report(**paths, error=f"{type(error).__name__}: {describe_error(error)}")
    finally:
        for future in futures:
            future.cancel()


def convert_one(job: Job, options: Options, with_digest: bool, _token: bytes = b"") -> Report:
    source, destination = job
    try:
        with open_source(source) as opened:
            report = write_ort(opened, destination, options, make_folder=True)
        return replace(report, sha256=_digest(destination)) if with_digest else report
    except (ConvertError, OSError) as error:
        message = describe_error(error, about=str(source))
        return Report(source=str(source), destination=str(destination), error=message)


def _digest(path: Path) -> str:
    import hashlib

    digest = hashlib.sha256()
    with open_source(path) as file:
        for chunk in FileRange(file, 0, file.size).chunks():
            digest.update(chunk)
    return digest.hexdigest()
