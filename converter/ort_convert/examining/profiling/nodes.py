"""Time by operator and by node, from the runtime's own profiler."""

import json
import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ort_convert.examining.profiling.memory import own_peak
from ort_convert.examining.verifying.feeds import Feeds
from ort_convert.results import Time
from ort_convert.running.session import Setup, Timed

RUNS = 4  # The first does not count.
MOST_RECORDED = (
    50_000_000  # Bytes. The profiler keeps a record of each node on each trip of a Loop.
)
STOPPED = "A run has too many steps to record, so the times by node cover only its start."
UNWRITTEN = "There are no times by node, since {} is full. Make room there, or set TMPDIR."
HOLDERS = ("If", "Loop", "Scan")  # The profiler counts their nodes too.
# Not read as JSON, since older releases write a node's name without escaping it.
EVENT = re.compile(
    r'"dur" *: *(\d+),[^{}]*?"name" *: *"(.*?)","args" *: *\{(?:[^\n]*?"op_name" *: *"([^"]*)")?',
    re.DOTALL,
)


class NodeTimes(NamedTuple):
    operators: tuple[Time, ...]
    nodes: tuple[Time, ...]
    caveat: str = ""


def times_of(app: Setup, feeds: Feeds, run_bytes: int) -> NodeTimes:
    """`run_bytes` is the memory that a run takes without the profiler."""
    with TemporaryDirectory() as scratch:
        session = Timed(app, profile_to=Path(scratch, "profile"))
        most, whole_runs = own_peak() + run_bytes + MOST_RECORDED, 0
        while whole_runs < RUNS and session.run_unless(feeds, lambda: own_peak() > most):
            whole_runs += 1
        text = session.end_profile().read_text("utf-8", "backslashreplace")
    if not text.endswith("\n]\n"):  # The runtime does not report a failed write.
        return NodeTimes((), (), UNWRITTEN.format(Path(scratch).parent))
    runs: list[Counter[tuple[str, str]]] = [Counter()]
    for microseconds, name, op_type in EVENT.findall(text):
        if name == "model_run":
            runs.append(Counter())
        elif name.endswith("_kernel_time") and op_type not in HOLDERS:
            runs[-1][_unescaped(name.removesuffix("_kernel_time")), op_type] += int(microseconds)
    counted = runs[1:whole_runs] or runs[:1]
    seconds = {key: statistics.median(run[key] for run in counted) / 1e6 for key in runs[0]}
    total, by_operator = sum(seconds.values()) or 1, defaultdict(list)
    for (_, op_type), spent in seconds.items():
        by_operator[op_type].append(spent)

    def ranked(parts: dict[tuple[str, str], list[float]]) -> tuple[Time, ...]:
        times = (
            Time(
                name=name,
                op_type=op_type,
                nodes=len(each),
                seconds=sum(each),
                share=sum(each) / total,
            )
            for (name, op_type), each in parts.items()
        )
        return tuple(sorted(times, key=lambda time: -time.seconds))

    operators = ranked({(op_type, op_type): each for op_type, each in by_operator.items()})
    nodes = ranked({key: [spent] for key, spent in seconds.items()})
    return NodeTimes(operators, nodes, "" if whole_runs else STOPPED)


def _unescaped(name: str) -> str:
    try:
        return str(json.loads(f'"{name}"'))
    except ValueError:
        return name
