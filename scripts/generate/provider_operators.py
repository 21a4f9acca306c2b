"""Gather the operators that the installed onnxruntime wheel lists for CoreML and NNAPI."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[2]
DESTINATION = ROOT / "converter/ort_convert/target/providers/operators.json"
TABLES = {
    "coreml": "coreml_supported_mlprogram_ops.md",
    "coreml-neuralnetwork": "coreml_supported_neuralnetwork_ops.md",
    "nnapi": "nnapi_supported_ops.md",
}


def operators_in(table: str) -> list[str]:
    """A misspelt name is left out: it matches no node in the runtime's own checker either."""
    rows = re.findall(r"^\|([\w.]+):(\w+)\|", table, re.MULTILINE)
    return sorted(
        name if domain == "ai.onnx" else f"{domain}.{name}"
        for domain, name in rows
        if domain != "ai.onnx" or onnx.defs.has(name)
    )


def gather() -> dict[str, object]:
    wheel = distribution("onnxruntime")
    folder = Path(str(wheel.locate_file("onnxruntime/tools/mobile_helpers")))
    lists = {key: operators_in((folder / name).read_text("utf-8")) for key, name in TABLES.items()}
    return {"release": ".".join(wheel.version.split(".")[:2]), **lists}


if __name__ == "__main__":
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in gather().items())
    DESTINATION.write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")
