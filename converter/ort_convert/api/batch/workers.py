"""Convert in worker processes. One that dies fails only its own model."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ort_convert.api.batch.converting import failed
from ort_convert.api.batch.jobs import Job
from ort_convert.errors import describe_error
from ort_convert.formats.storage.signals import ENDING_SIGNALS, unwinding_on_signals
from ort_convert.results import Report

MOST_WORKERS = 61 if sys.platform == "win32" else sys.maxsize  # Windows allows no more.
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
            # A dead worker breaks the whole pool. Run the next model alone, to see if it did it.
            try:
                yield from _in_pool(convert, [jobs[done]], 1)
            except BrokenProcessPool:
                yield failed(jobs[done], DIED)
            done += 1


def _in_pool(convert: Callable[[Job], Report], jobs: list[Job], workers: int) -> Iterator[Report]:
    others = multiprocessing.active_children()
    pool = ProcessPoolExecutor(min(workers, len(jobs), MOST_WORKERS), initializer=_prepare_worker)
    try:
        for future in [pool.submit(_work, convert, job) for job in jobs]:
            yield future.result()
    except BaseException:
        for worker in set(multiprocessing.active_children()).difference(others):
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and stops us.
    for number in ENDING_SIGNALS:  # A fork inherits the parent's handlers.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, which would wait for jobs for ever."""
    if sys.platform != "win32":  # A signal that this thread took would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _work(convert: Callable[[Job], Report], job: Job) -> Report:
    try:
        # Signals raise only here: the pool's own code would swallow the exception, and hang.
        with unwinding_on_signals():
            return convert(job)
    except SystemExit:  # The temporary file is gone by now. The pool would go on to the next job.
        os._exit(TERMINATED)
    except Exception as error:  # After a bug of ours, the other models still go on.
        return failed(job, f"{type(error).__name__}: {describe_error(error)}")
