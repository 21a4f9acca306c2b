"""Our file against the official converter's, natively or in onnxruntime-web."""

import os
import statistics
from pathlib import Path

from scripts.benchmark.chart import chart
from scripts.benchmark.measuring import (
    OFFICIAL,
    OURS,
    SCRIPTS,
    SESSION,
    expect,
    output_of,
    python,
    row,
    side_by_side,
)

given: list[Path] = []  # Models to race in place of the zoo.
# By whether the race is on the web: the release that runs it, and the targets.
RELEASES, WORST = {False: "1.32", True: "1.31"}, {False: 1.03, True: 1.05}
ZOO_MEAN, GIVEN_MEAN = {False: 0.85, True: 0.93}, {False: 0.95, True: 0.98}


def race(runs: int, is_web: bool) -> None:
    """The native race of the zoo draws the chart of the docs anew."""
    row("model", "official", "ours to that", "size", "conversion, official", "ours", is_head=True)
    shares = {}
    for source in given or [
        Path(f"{n}.onnx") for n in output_of(python(SCRIPTS / "zoo.py")).split()
    ]:
        name = source.stem
        official = python(*OFFICIAL, source, "--optimization_style", "Fixed", "--output_dir", ".")
        ours = [OURS, "to-ort", str(source), "-o", "ours.ort", "--no-supplement"]
        ours += ["--runtime-version", RELEASES[is_web]]
        floor, theirs, cost = side_by_side(
            min(runs, 3), python("-c", "import onnx"), official, ours
        )
        files = source.with_suffix(".inputs.npz"), "ours.ort", f"{name}.ort"
        line = output_of(python(SESSION, "web_race" if is_web else "race", *files))
        seconds, shares[name] = map(float, line.split())
        size = os.path.getsize("ours.ort") / os.path.getsize(f"{name}.ort")
        row(name, f"{seconds * 1e3:.1f} ms", f"{shares[name]:.2f}", f"{size:.2f}", theirs, cost)
        expect(shares[name] <= WORST[is_web] and size <= 1.02, f"{name}: no slower or larger")
        is_cheap = cost.cpu_seconds - floor.cpu_seconds <= theirs.cpu_seconds / 2
        expect(is_cheap and cost.megabytes <= 200, f"{name}: cost of optimising")
    mean, target = (
        statistics.geometric_mean(shares.values()),
        (GIVEN_MEAN if given else ZOO_MEAN)[is_web],
    )
    print(f"\nGeometric mean: {mean:.2f}")
    expect(mean <= target, f"a mean of {target} in the race")
    if not (given or is_web):
        (SCRIPTS.parents[1] / "docs" / "race.svg").write_text(chart(shares))
