"""Convert many models, going on past those that fail."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ort_convert.api.batch.jobs import Job, plan_jobs
from ort_convert.api.batch.shared_sizes import with_shared_sizes
from ort_convert.api.batch.shared_weights import noting_shared_weights
from ort_convert.errors import ConvertError, describe_error, listed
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
    checked = for_jobs(checked, jobs)
    results = (convert_one(job, checked) for job in jobs)
    if executor:
        results = _on_executor(executor, jobs, checked)
    reports = []
    with closing(results):
        for report in results:
            reports.append(report)
            if on_report:
                on_report(report)
    return noting_shared_weights(reports)


def for_jobs(options: Options, jobs: list[Job]) -> Options:
    """Raise once for what is wrong with the options, and not for each model."""
    options.target()
    if len(jobs) > 1 and isinstance(options.calibrate, Iterator):
        raise ValueError("an iterator has samples for one model only; give a list or a folder")
    # A model without a folder of its own would be fitted to the other models' samples.
    lacking = [str(source) for source, _ in jobs if options.for_model(source) is options]
    if 0 < len(lacking) < len(jobs):
        raise ConvertError(
            f"--calibrate has a folder of samples for some models, but none for {listed(lacking)}. "
            "Give each model a folder of its name, or convert those apart."
        )
    return with_shared_sizes(options, [source for source, _ in jobs])


def _on_executor(
    executor: "Executor", jobs: list[Job], options: Options
) -> Generator[Report, None, None]:
    # Paths become absolute, since workers may have another working directory.
    if options.build_config:
        options = options._replace(build_config=os.path.abspath(options.build_config))
    if options.custom_op_library:
        options = options._replace(custom_op_library=os.path.abspath(options.custom_op_library))
    if isinstance(options.calibrate, str | os.PathLike):
        options = options._replace(calibrate=os.path.abspath(options.calibrate))
    token = os.urandom(8)  # Dask would answer a repeated call with its earlier result.
    convert = partial(convert_one, options=options, _token=token)
    futures = [executor.submit(convert, (a.absolute(), b.absolute())) for a, b in jobs]
    try:
        for job, future in zip(jobs, futures, strict=True):
            try:
                yield replace(future.result(), source=str(job[0]), destination=str(job[1]))
            except Exception as error:  # A worker died, or met a bug of ours. The others go on.
                yield failed(job, f"{type(error).__name__}: {describe_error(error)}")
    finally:
        for future in futures:
            future.cancel()


def convert_one(
    job: Job, options: Options, with_digest: bool = True, _token: bytes = b""
) -> Report:
    source, destination = job
    try:
        with open_source(source) as opened:
            report = write_ort(opened, destination, options, make_folder=True)
        return replace(report, sha256=_digest(destination)) if with_digest else report
    except (ConvertError, OSError) as error:
        return failed(job, describe_error(error, about=str(source)))


def failed(job: Job, error: str) -> Report:
    source, destination = job
    return Report(source=str(source), destination=str(destination), error=error)


def _digest(path: Path) -> str:
    import hashlib

    digest = hashlib.sha256()
    with open_source(path) as file:
        for chunk in FileRange(file, 0, file.size).chunks():
            digest.update(chunk)
    return digest.hexdigest()
