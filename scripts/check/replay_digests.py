"""The half of replay.py that runs under each commit. It uses only the public interface."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ort_convert

OPTIONS: list[dict[str, Any]] = [
    {},
    {"optimize": None},
    {"optimize": "standard"},
    {"supplement": False, "runtime_version": "1.20"},
    {"keep_traces": True, "runtime_version": "1.32", "constant_weights": True},
    {"allow_unsupported": True},
    {"skip_rules": ["fold_constants"], "explain": True},
    *({"target_platform": platform} for platform in ("arm", "amd64", "web")),
    *({"provider": name} for name in ("coreml", "coreml-neuralnetwork", "nnapi")),
    *({"weights": form} for form in ("int8", "int4", "float16")),
    {"weights": "int8", "optimize": "standard", "keep_float": "*1*"},
    {"weights": "int8", "target_platform": "arm", "runtime_version": "1.32"},
]


def outcome(write: Callable[[], object], file: str) -> str:
    try:
        write()
    except ort_convert.ConvertError as error:
        return type(error).__name__
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def variants(model: str) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from ((str(options), options) for options in OPTIONS)
    with suppress(ort_convert.ConvertError):
        shapes = [value.shape or () for value in ort_convert.inspect(model).graph_inputs or ()]
        dims = {size: 1 for shape in shapes for size in shape if isinstance(size, str)}
        yield from [("fixed sizes", {"dims": dims, "provider": "nnapi"})] * bool(dims)
        for level in (None, "cpu"):
            ort_convert.to_ort(model, "build.ort", optimize=level)
            config = ort_convert.required_operators("build.ort", types=True).config
            Path("build.config").write_text(config, "utf-8")
            yield f"the build of level {level}", {"build_config": "build.config"}


def digests(model: str) -> Iterator[tuple[str, str]]:
    for name, options in variants(model):
        Path("m.ort").unlink(missing_ok=True)
        yield name, outcome(partial(ort_convert.to_ort, model, "m.ort", **options), "m.ort")
        if not options and Path("m.ort").exists():
            yield "again", outcome(partial(ort_convert.to_ort, "m.ort", "n.ort"), "n.ort")
            lift = partial(ort_convert.to_onnx, "m.ort", "m.onnx", optimized=True, portable=True)
            yield "lifted", outcome(lift, "m.onnx")


if __name__ == "__main__":
    models = json.load(sys.stdin)
    json.dump([(f"{path}, {name}", x) for path in models for name, x in digests(path)], sys.stdout)
