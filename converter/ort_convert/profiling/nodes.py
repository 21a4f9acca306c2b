"""Time by operator and by node, from the runtime's own profiler."""

import json
import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from ort_convert.results import Time
from ort_convert.runtime import App
from ort_convert.verifying.feeds import Feeds

RUNS = 4  # The first does not count.
HOLDERS = ("If", "Loop", "Scan")  # The profiler counts their nodes too.
# Not read as JSON, since older releases write a node's name without escaping it.
EVENT = re.compile(
    r'"dur" *: *(\d+),[^{}]*?"name" *: *"(.*?)","args" *: *\{(?:[^\n]*?"op_name" *: *"([^"]*)")?',
    re.DOTALL,
)


def times_of(app: App, feeds: Feeds) -> tuple[tuple[Time, ...], tuple[Time, ...]]:
    with TemporaryDirectory() as scratch:
        session = app.load(profile_to=Path(scratch, "profile"))
        for _ in range(RUNS):
            session.time(feeds)
        text = session.end_profile().read_text("utf-8", "backslashreplace")
    runs: list[Counter[tuple[str, str]]] = [Counter()]
    for microseconds, name, op_type in EVENT.findall(text):
        if name == "model_run":
            runs.append(Counter())
        elif name.endswith("_kernel_time") and op_type not in HOLDERS:
            runs[-1][_unescaped(name.removesuffix("_kernel_time")), op_type] += int(microseconds)
    seconds = {key: statistics.median(run[key] for run in runs[1:RUNS]) / 1e6 for key in runs[0]}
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
    return operators, ranked({key: [spent] for key, spent in seconds.items()})


def _unescaped(name: str) -> str:
    try:
        return str(json.loads(f'"{name}"'))
    except ValueError:
        return name
