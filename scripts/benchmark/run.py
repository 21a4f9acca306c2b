"""Time and peak memory of whole processes, ours beside the floor and the runtime's own writer.

floor: `import onnx` and one copy of the file. peer: an ONNX Runtime session that saves the model
with optimisations off. Exits 1 if a target is missed. Needs Linux and the dev dependencies.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from scripts.benchmark import racing
from scripts.benchmark.measuring import (
    MODELS,
    OFFICIAL,
    OURS,
    SCRIPTS,
    SESSION,
    Command,
    expect,
    missed,
    output_of,
    python,
    row,
    run_once,
    side_by_side,
)

PLAIN = (OURS, "to-ort", "--optimize", "none")
FLOOR = "import onnx, shutil, sys; shutil.copyfile(*sys.argv[1:])"
PEER = """import onnxruntime as ort, sys
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.optimized_model_filepath = sys.argv[2]
options.add_session_config_entry("session.save_model_format", sys.argv[2].split(".")[-1].upper())
ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])"""
AFTER_START_UP = """import sys, time
from ort_convert.cli import console
_, tiny, timed, *flags = sys.argv
for source in (tiny, timed):
    sys.argv[1:], start = ["to-ort", source, "-o", "out.ort", *flags], time.process_time()
    assert console() == 0
print(time.process_time() - start)"""
FETCH = "import huggingface_hub, sys; print(huggingface_hub.hf_hub_download(*sys.argv[1:]))"
MEMORY_LIMIT = 150  # MB


def fetch(name: str) -> Path:
    return Path(output_of(python("-c", FETCH, *MODELS[name])))


def generate(*arguments: object) -> None:
    output_of(python(SCRIPTS / "models.py", *map(str, arguments)))


def models(runs: int) -> None:
    head = ("floor", "peer", "to-ort", "to floor", "to peer", "peer export", "to-onnx", "verify")
    row("model", *head, is_head=True)
    for name in MODELS:
        source = fetch(name)
        output_of([*PLAIN, source, "-o", "ours.ort"])
        output_of(python("-c", PEER, source, "theirs.ort"))
        floor, peer, ours, export, back, verify = side_by_side(
            runs,
            python("-c", FLOOR, source, "out.onnx"),
            python("-c", PEER, source, "out.ort"),
            [*PLAIN, source, "-o", "out.ort"],
            python("-c", PEER, "theirs.ort", "out.onnx"),
            [OURS, "to-onnx", "ours.ort", "-o", "out.onnx"],
            [OURS, "verify", source, "ours.ort"],
        )
        to_floor, to_peer = ours.seconds / floor.seconds, ours.seconds / peer.seconds
        label = f"{name}, {source.stat().st_size / 1e6:.0f} MB"
        row(label, floor, peer, ours, f"{to_floor:.2f}", f"{to_peer:.2f}", export, back, verify)
        tolerance = 1.1 if name == "minilm_q8" else 1.0
        expect(to_floor <= 2, f"{name}: to-ort within twice the floor")
        expect(
            to_peer <= (1 / 3 if name == "kokoro" else tolerance), f"{name}: to-ort against peer"
        )
        expect(back.seconds <= export.seconds * tolerance, f"{name}: to-onnx against the export")
        expect(max(c.megabytes for c in (ours, back, verify)) < MEMORY_LIMIT, f"{name}: memory")


def sizes(runs: int) -> None:
    row("model", "runtime's file", "ours", "ours, stripped", "inspect", is_head=True)
    for name in MODELS:
        source = fetch(name)
        output_of(python("-c", PEER, source, "theirs.ort"))
        output_of([*PLAIN, source, "-o", "ours.ort"])
        output_of([OURS, "strip", "ours.ort", "-o", "bare.ort"])
        theirs, ours, bare = (os.path.getsize(f"{n}.ort") for n in ("theirs", "ours", "bare"))
        (inspect,) = side_by_side(runs, [OURS, "inspect", source])
        row(
            name, f"{theirs:,} B", f"{ours / theirs - 1:+.2%}", f"{bare / theirs - 1:+.2%}", inspect
        )
        expect(ours <= theirs * 1.01 and bare <= theirs, f"{name}: size")
        expect(inspect.seconds < 1, f"{name}: inspect within a second")


def memory(_: int) -> None:
    row("1.9 GB of weights", "to-ort", "to-onnx", is_head=True)
    for kind in ("inline", "external"):
        generate(kind, "large.onnx")
        there = run_once([*PLAIN, "large.onnx"])
        back = run_once([OURS, "to-onnx", "large.ort", "-o", "out/large.onnx"])
        row(kind, there, back)
        expect(max(there.megabytes, back.megabytes) < MEMORY_LIMIT, f"1.9 GB {kind}: memory")
        for path in Path().glob("large.*"):
            path.unlink()


def growth(kind: str, counts: Sequence[int], runs: int, *flags: str) -> None:
    """A row for a tenfold size. The first count is tiny, and takes the start-up off the clock."""
    for size in counts:
        generate(kind, f"{size}.onnx", size)
    tiny, *timed = (f"{size}.onnx" for size in counts)
    commands = [python("-c", AFTER_START_UP, tiny, path, *flags) for path in timed]
    rounds = [[float(output_of(c).split()[-1]) for c in commands] for _ in range(runs)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    row(kind, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}")
    expect(many <= 12 * few, " ".join([f"{kind}: linear time", *flags]))


def scaling(runs: int) -> None:
    row("to-ort, CPU time after start-up", "5,000", "50,000", "ratio", is_head=True)
    for kind in ("nodes", "initializers", "subgraphs"):
        growth(kind, (2, 5000, 50_000), runs, "--optimize", "none")


def width_scaling(runs: int) -> None:
    row("to-ort, CPU time after start-up", "1,000", "10,000", "ratio", is_head=True)
    for kind in ("carried", "float16"):
        growth(kind, (2, 1000, 10_000), runs, "--optimize", "none")


def update(_: int) -> None:
    generate("zoo", "sources", 500)
    command = [OURS, "to-ort", "sources", "-o", "assets", "--optimize", "cpu", "--update"]
    first = run_once(command).seconds
    again = statistics.median(run_once(command).seconds for _ in range(5))
    print(f"\n--update of 500 small models: {first:.2f} s, and then {again:.2f} s")
    expect(5 * again < first, "a second update within a fifth of the first")


def optimizer_scaling(runs: int) -> None:
    row("--optimize cpu, CPU time after start-up", "10,000", "100,000", "ratio", is_head=True)
    for kind in ("convolutions", "activations"):
        growth(kind, (20, 10_000, 100_000), min(runs, 3), "--optimize", "cpu")
        expect_fused(optimizing("20.onnx"), kind)


def optimizer_memory(_: int) -> None:
    row("--optimize cpu, Conv and BatchNorm", "CPU time", "peak memory", is_head=True)
    peaks = []
    for kind, megabytes in (("wide", 100), ("wide", 1000), ("deep", 1000)):
        generate(kind, "large.onnx", megabytes)
        cost = run_once(optimizing("large.onnx"))
        row(f"{megabytes:,} MB, {kind}", f"{cost.cpu_seconds:.2f} s", f"{cost.megabytes:.0f} MB")
        expect(os.path.getsize("out.ort") < 1.08e6 * megabytes, f"{megabytes} MB: no second copy")
        expect_fused(optimizing("large.onnx"), f"{megabytes} MB", share=2)
        back = run_once([OURS, "to-onnx", shutil.move("out.ort", "large.ort"), "-o", "out.onnx"])
        expect(back.megabytes < MEMORY_LIMIT, f"{megabytes} MB: memory of restoring")
        peaks.append(cost.megabytes)
    # The deep model has ten times the nodes too, and memory does follow those.
    expect(peaks[1] <= 1.1 * peaks[0] and max(peaks) < MEMORY_LIMIT, "flat memory at cpu")
    Path("large.onnx").unlink()


def optimizing(path: str) -> Command:
    return [OURS, "to-ort", path, "-o", "out.ort", "--optimize", "cpu"]


def expect_fused(command: Command, kind: str, share: int = 4) -> None:
    (report,) = json.loads(output_of([*command, "--json"]))
    expect(share * report["nodes_after"] <= report["nodes_before"], f"{kind}: the rules fire")


def startup(runs: int) -> None:
    (cost,) = side_by_side(3 * runs, [OURS, "--help"])
    print(f"\n--help: {cost.seconds * 1000:.0f} ms")
    expect(cost.seconds < 0.1, "--help within 100 ms")


def batch(runs: int) -> None:
    generate("zoo", "zoo", 500)
    official = python(*OFFICIAL, "zoo", "--output_dir", "out")
    theirs, ours = side_by_side(min(runs, 3), official, [OURS, "to-ort", "zoo", "-o", "out"])
    print(f"\n500 small models: official {theirs.seconds:.2f} s, to-ort {ours.seconds:.2f} s")
    expect(3 * ours.seconds <= theirs.seconds, "500 models three times faster")


def write_plain_and_optimized(source: Path) -> None:
    output_of([*PLAIN, source, "-o", "ours.ort"])
    output_of([OURS, "to-ort", source, "-o", "optimized.ort", "--optimize", "cpu"])


def device(runs: int) -> None:
    """What an app sees: session start and private memory."""
    head = (".onnx", "peer's .ort", "peer's, in place", "ours, in place", "optimised, in place")
    row("model", *head, is_head=True)
    for name in MODELS:
        source = fetch(name)
        output_of(python("-c", PEER, source, "theirs.ort"))
        write_plain_and_optimized(source)
        files = [(str(source), "copy"), ("theirs.ort", "copy")]
        files += [(path, "map") for path in ("theirs.ort", "ours.ort", "optimized.ort")]
        commands = [python(SESSION, "start", *file) for file in files]
        rounds = [[output_of(command) for command in commands] for _ in range(runs)]
        cells = []
        for lines in zip(*rounds, strict=True):
            samples = [map(float, line.split()) for line in lines]
            start, private = map(statistics.median, zip(*samples, strict=True))
            cells.append(f"{start * 1e3:,.0f} ms, {private:.0f} MB")
        row(name, *cells)


def inference(_: int) -> None:
    row("one inference", ".onnx", ".ort", ".ort, optimised", is_head=True)
    generate("qdq", "qdq.onnx")
    for name in [*MODELS, "qdq"]:
        source = fetch(name) if name in MODELS else Path("qdq.onnx")
        write_plain_and_optimized(source)
        line = output_of(python(SESSION, "inference", name, source, "ours.ort", "optimized.ort"))
        row(name, *(f"{float(seconds) * 1e3:.1f} ms" for seconds in line.split()))


def race(runs: int) -> None:
    racing.race(runs, is_web=False)


def web_race(runs: int) -> None:
    racing.race(runs, is_web=True)


def tasks(_: int) -> None:
    """What smaller weights cost on real text."""
    output_of(python(SCRIPTS / "tasks.py"))
    head, *rows = json.loads(Path("tasks.json").read_bytes())
    row(*head, is_head=True)
    for cells in rows:
        row(*cells)
    for model in dict.fromkeys(cells[0] for cells in rows):
        scores = {cells[1]: float(cells[3]) for cells in rows if cells[0] == model}
        expect(
            scores["int8"] >= scores["official int8"] - 0.01, f"{model}: int8 beside the official"
        )


def default(runs: int) -> None:
    """What the command with no flags costs, and what the way back does. Times are CPU times."""
    head = ("size", "conversion, official", "ours", "share", "plain restore", "restore", "ratio")
    row("model", *head, is_head=True)
    for name in output_of(python(SCRIPTS / "zoo.py")).split():
        source = f"{name}.onnx"
        output_of([OURS, "to-ort", source, "-o", "ours.ort"])
        # Four-bit weights have no plain file.
        level = "standard" if "int4" in name else "none"
        output_of([OURS, "to-ort", source, "-o", "plain.ort", "--optimize", level])
        floor, theirs, ours, plain, back = side_by_side(
            min(runs, 3),
            python("-c", "import onnx"),
            python(*OFFICIAL, source, "--optimization_style", "Fixed"),
            [OURS, "to-ort", source, "-o", "out.ort"],
            [OURS, "to-onnx", "plain.ort", "-o", "out.onnx"],
            [OURS, "to-onnx", "ours.ort", "-o", "out.onnx"],
        )
        size = os.path.getsize("ours.ort") / max(map(os.path.getsize, (source, f"{name}.ort")))
        share = (ours.cpu_seconds - floor.cpu_seconds) / theirs.cpu_seconds
        ratio = back.cpu_seconds / plain.cpu_seconds
        row(name, f"{size:.2f}", theirs, ours, f"{share:.2f}", plain, back, f"{ratio:.1f}")
        expect(size <= 1.08, f"{name}: size with the supplement")
        expect(share <= 0.5 and ours.megabytes <= 200, f"{name}: cost of a default conversion")
        expect(ratio <= 3, f"{name}: restoring within three plain restores")


PARTS: list[Callable[[int], None]] = [
    models,
    sizes,
    memory,
    scaling,
    width_scaling,
    optimizer_scaling,
    optimizer_memory,
    startup,
    batch,
    update,
    device,
    inference,
    race,
    web_race,
    tasks,
    default,
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in PARTS}
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all"
    )
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument(
        "--models",
        type=Path,
        metavar="FOLDER",
        help="race these in place of the zoo: each NAME.onnx, with NAME.inputs.npz beside it",
    )
    arguments = parser.parse_args()
    racing.given[:] = sorted(arguments.models.resolve().glob("*.onnx")) if arguments.models else []
    if arguments.models and not racing.given:
        parser.error(f"{arguments.models} holds no model")
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in arguments.parts or parts:
            parts[name](arguments.runs)
    print("".join(f"\nMISSED {target}" for target in missed) or "\nAll targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
