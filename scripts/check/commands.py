"""Run every command, with and without a run, on a real model of each kind."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ort_convert import cli
from ort_convert.cli.verify import CANNOT_JUDGE

# Models of the benchmark's zoo. The float16 and the four-bit one are made from "minilm".
KINDS = {
    "ocr_cls": "float",
    "minilm": "float",
    "minilm_fp16": "float16",
    "ocr_cls_qdq": "QDQ",
    "minilm_q8": "dynamic",
    "minilm_int4": "four-bit",
    "whisper_decoder_q8": "subgraphs",
}
# Later lines read what earlier ones wrote.
COMMANDS = """
validate {source}
inspect {source} --provider coreml
to-ort {source} -o {out}/cpu.ort --explain
to-ort {source} -o {out}/standard.ort --optimize standard --json
validate {out}/cpu.ort
inspect {out}/cpu.ort --json
inspect {out}/standard.ort --graph
ops-config {out}/cpu.ort --types -o {out}/ops.config
ops-config {source} --check {out}/ops.config
to-onnx {out}/cpu.ort -o {out}/back.onnx
to-onnx {out}/cpu.ort -o {out}/optimized.onnx --optimized
diff {source} {out}/cpu.ort
strip {out}/cpu.ort -o {out}/stripped.ort
verify {source} {out}/cpu.ort
verify {source} {out}/cpu.ort --run
verify {source} {out}/standard.ort --inputs {inputs} --json
verify {source} {out}/stripped.ort --inputs {inputs} --locate
profile {out}/cpu.ort {source} --inputs {inputs} --seconds 0
""".strip().splitlines()


def failures(source: Path, inputs: Path, *conversion: str) -> Iterator[str]:
    """What each failing command printed. The commands that convert also get `conversion`."""
    with TemporaryDirectory() as out:
        for line in COMMANDS:
            words = [word.format(source=source, inputs=inputs, out=out) for word in line.split()]
            converts = words[0] in ("to-ort", "ops-config") and words[1] == str(source)
            with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
                status = cli.main([*words, *conversion * converts])
            # Made-up inputs may leave a classifier's output the same, which proves nothing.
            if status and not (status == CANNOT_JUDGE and "--run" in words):
                yield f"{' '.join(words)} exits {status}:\n{printed.getvalue()}"


def main() -> int:
    from scripts.benchmark.zoo import entries

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=".tools/zoo", help="where to keep them")
    folder = parser.parse_args().models
    folder.mkdir(parents=True, exist_ok=True)
    zoo, failed = dict(entries()), 0
    for name, kind in KINDS.items():
        source, inputs = folder / f"{name}.onnx", folder / f"{name}.inputs.npz"
        if not inputs.exists():
            zoo[name].write(source)
            np.savez(inputs, **zoo[name].feeds)
        found = list(failures(source, inputs))
        print(*found, f"{name} ({kind}): {len(found)} of {len(COMMANDS)} commands fail", sep="\n")
        failed += len(found)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
