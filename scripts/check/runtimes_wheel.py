"""Run the cases in a folder under whichever onnxruntime is installed. See runtimes.py."""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime


def run(folder: Path) -> None:
    inputs = json.loads((folder / "inputs.json").read_text())
    feeds = {
        name: np.fromfile(folder / f"input{number}", dtype).reshape(shape)
        for number, (name, dtype, shape) in enumerate(inputs)
    }
    for model in sorted(folder.glob("model.*")):
        results = folder / model.suffix[1:]
        results.mkdir()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        if model.suffix == ".onnx":  # Fusions would change the reference's rounding.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
            outputs = session.run(None, feeds)
        except Exception as error:
            (results / "error").write_text(str(error))
            continue
        for number, output in enumerate(outputs):
            (results / f"output{number}").write_bytes(output.tobytes())
        (results / "shapes.json").write_text(json.dumps([output.shape for output in outputs]))


if __name__ == "__main__":
    for case in sorted(Path(sys.argv[1]).iterdir()):
        run(case)
