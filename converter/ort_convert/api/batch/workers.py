"""Convert in processes of our own, of which one may die without failing the others' models."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from ort_convert.api.batch.jobs import Job
from ort_convert.errors import describe_error
from ort_convert.formats.storage.signals import ENDING, unwinding_on_signals
from ort_convert.results import Report

MOST_WORKERS = 61 if sys.platform == "win32" else sys.maxsize  # Windows waits for no more.
TERMINATED = 128 + signal.SIGTERM
DIED = "the process that converted it died, perhaps for lack of memory. Try fewer --jobs."


def in_processes(
    convert: Callable[[Job], Report], jobs: list[Job], workers: int
) -> Generator[Report, None, None]:
    done = 0
    while done < len(jobs):
        try:
            for report in _in_pool(convert, jobs[done:], workers):
                done += 1
                yield report
        except BrokenProcessPool:
            # A death breaks the whole pool. Alone, the next model shows whether it is the cause.
            try:
                yield from _in_pool(convert, [jobs[done]], 1)
            except BrokenProcessPool:
                yield _failed(jobs[done], DIED)
            done += 1


def _in_pool(convert: Callable[[Job], Report], jobs: list[Job], workers: int) -> Iterator[Report]:
    with _pool(min(workers, len(jobs), MOST_WORKERS)) as pool:
        for future in [pool.submit(_work, convert, job) for job in jobs]:
            yield future.result()


@contextmanager
def _pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    others = multiprocessing.active_children()
    pool = ProcessPoolExecutor(workers, initializer=_prepare_worker)
    try:
        yield pool
    except BaseException:
        for worker in set(multiprocessing.active_children()).difference(others):
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and stops us.
    for number in ENDING:  # A fork inherits the parent's handlers.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, which would wait for jobs for ever."""
    if sys.platform != "win32":  # A signal that this thread took would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _work(convert: Callable[[Job], Report], job: Job) -> Report:
    try:
        # Only around a conversion: the pool's own code would swallow the exception, and hang.
        with unwinding_on_signals():
            return convert(job)
    except SystemExit:  # The temporary file is gone by now. The pool would go on to the next job.
        os._exit(TERMINATED)
    except Exception as error:  # A fault of ours: the other models go on.
        return _failed(job, f"{type(error).__name__}: {describe_error(error)}")


def _failed(job: Job, error: str) -> Report:
    source, destination = job
    return Report(source=str(source), destination=str(destination), error=error)
