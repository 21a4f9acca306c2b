"""Two files take turns on the same inputs, natively or in onnxruntime-web."""

import os
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from scripts.benchmark.measuring import (
    ENVIRONMENT,
    OFFICIAL,
    OURS,
    SCRIPTS,
    SESSION,
    ZOO,
    Command,
    expect,
    output_of,
    python,
)
from scripts.benchmark.tables import row


class Track(NamedTuple):
    """Where a race runs, and the most that our time may be, as a share of the official file's."""

    name: str
    mode: str  # Of session.py.
    release: str
    worst: float
    zoo_mean: float
    given_mean: float


NATIVE = Track("x86", "race", "1.32", 1.03, 0.85, 0.95)
WEB = Track("onnxruntime-web", "web_race", "1.31", 1.05, 0.93, 0.98)
LARGE_MEANS = {"Time": 0.9, "Memory": 0.65}
CONVOLUTIONAL = ("basic_pitch", "ocr_det", "ocr_cls")
INSTALL_WEB = "from scripts.check.runtimes import web_modules; print(web_modules())"
given: list[Path] = []  # Models to race in place of the zoo.


def sources(*names: str) -> list[Path]:
    """The given models, or else those named of the zoo, or else all of it."""
    if given:
        return given
    fetched = output_of(python(SCRIPTS / "zoo.py")).split()
    return [ZOO / f"{name}.onnx" for name in names or fetched]


def official(source: Path, *flags: str) -> Command:
    return python(*OFFICIAL, source, "--optimization_style", "Fixed", "--output_dir", ".", *flags)


def converted(source: Path, file: str, *flags: str | Path, track: Track = NATIVE) -> str:
    target = ("--no-supplement", "--runtime-version", track.release)
    output_of([OURS, "to-ort", source, "-o", file, *target, *flags])
    return file


def timed(source: Path, ours: str, theirs: str | Path, track: Track = NATIVE) -> list[float]:
    """Their seconds on the inputs beside the source, and our share of them."""
    inputs = source.with_suffix(".inputs.npz")
    return list(map(float, output_of(python(SESSION, track.mode, inputs, ours, theirs)).split()))


def running(source: Path, *files: str) -> list[float]:
    """Each file's peak of memory in MB, on the inputs beside the source."""
    inputs = source.with_suffix(".inputs.npz")
    return [float(output_of(python(SESSION, "running", inputs, file))) for file in files]


def large(_: int) -> None:
    head = ("Official time", "Our share", "Official memory", "Ours", "Our share")
    row("On large inputs", *head, is_head=True)
    names, shares = output_of(python(SCRIPTS / "zoo.py", "large")).split(), []
    for source in (ZOO / f"{name}.onnx" for name in names):
        output_of(official(source))
        files = converted(source, "ours.ort"), f"{source.stem}.ort"
        (seconds, share), (ours, theirs) = timed(source, *files), running(source, *files)
        memory = f"{theirs:.0f} MB", f"{ours:.0f} MB", f"{ours / theirs:.2f}"
        row(source.stem.removesuffix("_large"), f"{seconds * 1e3:.0f} ms", f"{share:.2f}", *memory)
        expect(share <= NATIVE.worst and ours <= 1.05 * theirs, f"{source.stem}: time and memory")
        shares.append((share, ours / theirs))
    row("Ours over the official file's, on large inputs", "Mean", "Best", "Worst", is_head=True)
    for (name, target), found in zip(LARGE_MEANS.items(), zip(*shares, strict=True), strict=True):
        row(name, *(f"{summary(found):.2f}" for summary in (geometric_mean, min, max)))
        expect(geometric_mean(found) <= target, f"large inputs: a mean {name} of {target}")


def race(_: int) -> None:
    ENVIRONMENT["NODE_PATH"] = output_of(python("-c", INSTALL_WEB))
    head = ("Official file, x86", "Our share, x86", "On the web", "Of its memory", "Of its size")
    row("Model", *head, is_head=True)
    shares: dict[Track, list[float]] = {NATIVE: [], WEB: []}
    for source in sources():
        name, theirs, seconds, sizes = source.stem, f"{source.stem}.ort", {}, {}
        output_of(official(source))
        for track, found in shares.items():
            ours = converted(source, "ours.ort", track=track)
            seconds[track], share = timed(source, ours, theirs, track)
            sizes[track] = os.path.getsize(ours) / os.path.getsize(theirs)
            found.append(share)
            if track is NATIVE:
                memory, their_memory = running(source, ours, theirs)
            is_met = share <= track.worst and sizes[track] <= 1.02
            expect(is_met, f"{name}, {track.name}: no slower or larger")
        figures = (shares[NATIVE][-1], shares[WEB][-1], memory / their_memory, sizes[NATIVE])
        row(name, f"{seconds[NATIVE] * 1e3:.1f} ms", *(f"{figure:.2f}" for figure in figures))
    means = ("Mean", "Without the best", "Best", "Worst")
    row("Our time over the official file's", *means, is_head=True)
    for track, found in shares.items():
        mean, rest = geometric_mean(found), geometric_mean(sorted(found)[1:] or found)
        row(track.name, *(f"{share:.2f}" for share in (mean, rest, min(found), max(found))))
        target = track.given_mean if given else track.zoo_mean
        expect(mean <= target, f"{track.name}: a mean of {target} in the race")


def layouts(_: int) -> None:
    """On x86 the runtime can give convolutions a layout that no portable file may have."""
    row("Our time over that of", "The `.onnx` file", "An official `amd64` file", is_head=True)
    for source in sources(*CONVOLUTIONAL):
        output_of(official(source, "--target_platform", "amd64"))
        ours, rivals = converted(source, "ours.ort"), (source, Path(f"{source.stem}.ort"))
        row(source.stem, *(f"{timed(source, ours, rival)[1]:.2f}" for rival in rivals))


def smaller(_: int) -> None:
    forms = ("int8", "int4", "float16")
    row("Time over our float file's", *(f"`{form}`" for form in forms), is_head=True)
    for source in sources("minilm", "ocr_det"):
        wide = converted(source, "float.ort")
        files = [converted(source, f"{form}.ort", "--weights", form) for form in forms]
        row(source.stem, *(f"{timed(source, file, wide)[1]:.2f}" for file in files))
