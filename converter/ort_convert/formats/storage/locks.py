"""Let one process at a time read and rewrite a file in a folder. No lock outlives its process."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ATTEMPTS, SECONDS_BETWEEN = 100, 0.05


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Where the file system has no locks, the work goes ahead without one."""
    with ExitStack() as stack:
        if sys.platform == "win32":
            flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
            for _ in range(ATTEMPTS):
                with suppress(OSError):
                    stack.callback(os.close, os.open(folder / ".ort-convert.lock", flags))
                    break
                time.sleep(SECONDS_BETWEEN)
        else:
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
