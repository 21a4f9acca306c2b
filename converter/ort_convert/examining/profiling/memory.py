"""The memory that a model takes, measured in a process that holds nothing else."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from ort_convert.running import session as runtime

# With our own path: -m would import a user's random.py from the working folder.
START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _main; _main()"


def peak_bytes(app: runtime.Setup, feeds: dict[str, Any]) -> int | None:
    if sys.platform == "win32":
        return None
    command = [sys.executable, "-c", START, *map(str, sys.path)]
    child = subprocess.run(command, input=pickle.dumps((app, feeds)), capture_output=True)
    return None if child.returncode else int(child.stdout.split()[-1])


def own_peak() -> int:
    """The most memory that this process has had. Windows does not tell."""
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # There, getrusage starts from the parent's peak.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _main() -> None:
    app, feeds = pickle.load(sys.stdin.buffer)
    runtime.require()
    before = own_peak()
    runtime.Timed(app).time(feeds)
    print("", own_peak() - before)
