"""Time and peak memory of whole processes, ours beside the floor and the runtime's own writer.

floor: `import onnx` and one copy of the file. peer: an ONNX Runtime session that saves the model
with optimisations off. Exits 1 if a target is missed. Needs Linux and the dev dependencies.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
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
    run_once,
    side_by_side,
)
from scripts.benchmark.tables import publish, row
from scripts.benchmark.trade_off import trade_off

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


def machine() -> None:
    cpu = Path("/proc/cpuinfo").read_text()
    name = re.findall(r"model name\s*: (.*)", cpu) or [platform.machine()]
    features = [text for flag, text in (("avx512f", "AVX-512"), ("_vnni", "VNNI")) if flag in cpu]
    row("CPU", "Cores", "Python", "onnx", "onnxruntime", is_head=True)
    releases = platform.python_version(), version("onnx"), version("onnxruntime")
    row(", ".join([name[0], *features]), os.cpu_count(), *releases)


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


def device(runs: int) -> None:
    """What an app sees: session start and private memory."""
    head = ("`.onnx`", "Official `.ort`", "Official, in place", "Ours", "Ours, in place")
    row("Session start", *head, is_head=True)
    for name in MODELS:
        source = Path(shutil.copyfile(fetch(name), "theirs.onnx"))
        output_of(racing.official(source))
        output_of([OURS, "to-ort", source, "-o", "ours.ort"])
        files = [(str(source), "copy")]
        files += [(path, mode) for path in ("theirs.ort", "ours.ort") for mode in ("copy", "map")]
        commands = [python(SESSION, "start", *file) for file in files]
        rounds = [[output_of(command) for command in commands] for _ in range(runs)]
        cells = []
        for lines in zip(*rounds, strict=True):
            samples = [map(float, line.split()) for line in lines]
            start, private = map(statistics.median, zip(*samples, strict=True))
            cells.append(f"{start * 1e3:,.0f} ms, {private:.0f} MB")
        row(name, *cells)


def inference(_: int) -> None:
    row("One inference", "`.onnx`", "`--optimize none`", "No flags", is_head=True)
    generate("qdq", "qdq.onnx")
    for name in [*MODELS, "qdq"]:
        source = fetch(name) if name in MODELS else Path("qdq.onnx")
        output_of([*PLAIN, source, "-o", "ours.ort"])
        output_of([OURS, "to-ort", source, "-o", "optimized.ort"])
        line = output_of(python(SESSION, "inference", name, source, "ours.ort", "optimized.ort"))
        row(name, *(f"{float(seconds) * 1e3:.1f} ms" for seconds in line.split()))


def task(name: str, head: Sequence[str], loss_format: str) -> dict[str, float]:
    """Print what smaller weights cost on real text, and return the loss of each variant."""
    output_of(python(SCRIPTS / "tasks.py", name))
    variants = {found["name"]: found for found in json.loads(Path("tasks.json").read_bytes())}
    row(*head, is_head=True)
    for label, found in variants.items():
        size = f"{found['bytes'] / 1e6:.0f} MB"
        row(label, size, f"{found['same']:.0%}", format(found["loss"], loss_format))
    is_level = variants["int8"]["same"] >= variants["Official, 8 bits"]["same"] - 0.01
    expect(is_level, f"{head[0]}: int8 beside the official quantiser")
    return {label: found["loss"] for label, found in variants.items()}


def similarity(_: int) -> None:
    head = ("MiniLM", "Size", "Same nearest sentence", "Relative error")
    errors = task("similarity", head, ".3f")
    share = errors["int4, calibrated"] / errors["Official, 4 bits"]
    expect(share <= 0.7, f"MiniLM: calibrated int4, {share:.2f} of the official error for 0.7")


def next_token(_: int) -> None:
    head = ("SmolLM2-135M", "Size", "Same next token", "Perplexity")
    perplexities = task("next_token", head, ".1f")
    is_lower = perplexities["int4, calibrated"] < perplexities["Official, 4 bits"]
    expect(is_lower, "SmolLM2: calibrated int4 below the official perplexity")


def default(runs: int) -> None:
    """What the command with no flags costs, and what the way back does."""
    row("Converting", "Size", "Official", "Ours", "Restoring", is_head=True)
    for source in racing.sources():
        name = source.stem
        output_of([OURS, "to-ort", source, "-o", "ours.ort"])
        # Four-bit weights have no plain file.
        level = "standard" if "int4" in name else "none"
        output_of([OURS, "to-ort", source, "-o", "plain.ort", "--optimize", level])
        floor, theirs, ours, plain, back = side_by_side(
            min(runs, 3),
            python("-c", "import onnx"),
            racing.official(source),
            [OURS, "to-ort", source, "-o", "out.ort"],
            [OURS, "to-onnx", "plain.ort", "-o", "out.onnx"],
            [OURS, "to-onnx", "ours.ort", "-o", "out.onnx"],
        )
        official_size = os.path.getsize(f"{name}.ort")
        size = os.path.getsize("ours.ort") / max(source.stat().st_size, official_size)
        share = (ours.cpu_seconds - floor.cpu_seconds) / theirs.cpu_seconds
        ratio = back.cpu_seconds / plain.cpu_seconds
        row(name, f"{source.stat().st_size / 1e6:.1f} MB", theirs, ours, back)
        expect(size <= 1.08, f"{name}: size with the supplement, {size:.2f} for 1.08")
        expect(share <= 0.5, f"{name}: CPU time beyond `import onnx`, {share:.2f} for 0.5")
        expect(ours.megabytes <= 200, f"{name}: memory of a default conversion")
        expect(ratio <= 3, f"{name}: restoring, {ratio:.1f} plain restores for 3")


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
    racing.race,
    racing.large,
    racing.layouts,
    racing.smaller,
    trade_off,
    similarity,
    next_token,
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
    parser.add_argument(
        "--publish", action="store_true", help="renew the tables and charts that the docs show"
    )
    arguments = parser.parse_args()
    if arguments.models and arguments.publish:
        parser.error("the docs show the zoo, so --publish takes no --models")
    racing.given[:] = sorted(arguments.models.resolve().glob("*.onnx")) if arguments.models else []
    if arguments.models and not racing.given:
        parser.error(f"{arguments.models} holds no model")
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        machine()
        for name in arguments.parts or parts:
            parts[name](arguments.runs)
    if arguments.publish:
        publish()
    print("".join(f"\nMISSED {target}" for target in missed) or "\nAll targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
