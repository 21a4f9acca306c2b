"""The memory that a model takes, measured in a process that holds nothing else."""

import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ort_convert.running.session import Session, Values, require

Loader = Callable[..., Session]  # A loader makes a new session of one model, and can be pickled.
# The child gets our own search path: with -m, a user's random.py in the working folder would run.
START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _main; _main()"


def peak_bytes(load: Loader, feeds: Values) -> int | None:
    if sys.platform == "win32":
        return None
    command = [sys.executable, "-c", START, *map(str, sys.path)]
    child = subprocess.run(command, input=pickle.dumps((load, feeds)), capture_output=True)
    return None if child.returncode else int(child.stdout.split()[-1])


def own_peak() -> int:
    """The most memory that this process has had. Windows does not tell."""
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # On Linux, getrusage starts from the parent's peak.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _main() -> None:
    load, feeds = pickle.load(sys.stdin.buffer)
    require()
    before = own_peak()
    load().time(feeds)
    print("", own_peak() - before)
