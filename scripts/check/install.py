"""Install the built wheel, or the git URL, into a fresh environment, and run every level there."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IS_FUSED = "import ort_convert as c; assert 'FusedConv' in c.required_operators('tiny.ort').config"
NO_RUNTIME = "import importlib.util as u; assert not u.find_spec('onnxruntime')"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit by its URL")
    from_git = parser.parse_args().git
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")

        def run(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, env=environment, check=True)

        run("uv", "venv", "--quiet", "--python", sys.executable, "env")
        if not from_git:
            run("uv", "build", "--quiet", "--out-dir", "dist", ROOT)
        package = f"git+{ROOT.as_uri()}" if from_git else next(folder.glob("dist/*.whl"))
        run("uv", "pip", "install", "--quiet", "--python", "env", package)
        run(programs / "python", "-c", NO_RUNTIME)
        run(programs / "python", ROOT / "examples/make_model.py")
        for level in ("none", "standard", "runtime", "cpu", "fixed"):
            run(programs / "ort-convert", "to-ort", "tiny.onnx", "--optimize", level)
            run(programs / "ort-convert", "verify", "tiny.onnx", "tiny.ort")
        run(programs / "python", "-c", IS_FUSED)
        run(programs / "python", "-m", "ort_convert.compat", "tiny.onnx", "--save_optimized")


if __name__ == "__main__":
    main()
