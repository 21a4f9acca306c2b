"""Time by operator and by node, from the runtime's own profiler."""

import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from ort_convert.errors import UnsupportedModelError
from ort_convert.examining.profiling.memory import Loader, own_peak
from ort_convert.findings import Time
from ort_convert.running.session import Values

Times = tuple[Time, ...]
RUNS = 4  # The first run does not count, since it also allocates.
MOST_RECORDED = 50_000_000  # The profiler's record of each trip of a Loop may take so many bytes.
STOPPED = "A run has too many steps to record, so the times by node cover only its start."
UNREADABLE = (
    "There are no times by node, since the runtime's record cannot be read. If {} is full, make "
    "room or set TMPDIR. If a node's name has a quote or a backslash, upgrade onnxruntime."
)
CONTAINERS = ("If", "Loop", "Scan")  # The profiler also counts the nodes inside these.
KEYS = ("name", "dur", "args", "op_name")  # The rest of an event would only take memory.


def node_times(load: Loader, feeds: Values, run_bytes: int) -> tuple[Times, Times, str]:
    """The times by operator and by node, and a caveat. A run alone takes `run_bytes` of memory."""
    with TemporaryDirectory() as scratch:
        session = load(profile_to=Path(scratch, "profile"))
        most, whole_runs = own_peak() + run_bytes + MOST_RECORDED, 0
        try:
            while whole_runs < RUNS and own_peak() <= most:
                session.run(feeds, must_stop=lambda: own_peak() > most)
                whole_runs += 1
        except UnsupportedModelError:
            if own_peak() <= most:
                raise
        text = Path(session.native.end_profiling()).read_text("utf-8", "replace")
    try:
        events = json.loads(text, object_hook=lambda each: {k: each[k] for k in KEYS if k in each})
    except ValueError:
        return (), (), UNREADABLE.format(gettempdir())
    runs: list[Counter[tuple[str, str]]] = [Counter()]
    for event in events:
        name, op_type = event["name"], event["args"].get("op_name")
        if name == "model_run":
            runs.append(Counter())
        elif name.endswith("_kernel_time") and op_type not in CONTAINERS:
            runs[-1][name.removesuffix("_kernel_time"), op_type] += event["dur"]
    counted = runs[1:whole_runs] or runs[:1]
    nodes = [(*key, statistics.median(run[key] for run in counted) / 1e6) for key in runs[0]]
    operators = [(op_type, op_type, seconds) for _, op_type, seconds in nodes]
    return _ranked(operators), _ranked(nodes), "" if whole_runs else STOPPED


def _ranked(timed: list[tuple[str, str, float]]) -> Times:
    """Add up the seconds of each name and operator, the largest first."""
    spent: dict[tuple[str, str], float] = defaultdict(float)
    counts = Counter((name, op_type) for name, op_type, _ in timed)
    for name, op_type, seconds in timed:
        spent[name, op_type] += seconds
    total = sum(spent.values()) or 1
    return tuple(
        Time(name=key[0], op_type=key[1], nodes=counts[key], seconds=seconds, share=seconds / total)
        for key, seconds in sorted(spent.items(), key=lambda item: -item[1])
    )
