"""Open examples/web in headless Chromium, with WebGPU and without, and check what it shows.

Each model is converted once, for WebGPU. Its scores must be the source's, and the browser must have
dispatched shaders only if it has a GPU, which SwiftShader emulates. A file that is missing, cut
short or a web page must give a readable error, as must one for the CPU that WebGPU would misread.
Needs npm and Chromium. Exits 1 on a failure.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, Queue
from typing import Any

import numpy as np
import onnx

import ort_convert
from ort_convert.running.session import Session
from scripts.check.runtimes import WEB_VERSION, web_modules

ROOT = Path(__file__).resolve().parents[2]
IMAGE = (np.arange(3 * 32 * 32, dtype=np.float32) % 251 / 256).reshape(1, 3, 32, 32)  # The page's.
TOLERANCE = 1e-5  # A share of the largest score. Each backend sums in an order of its own.
PATIENCE = 60  # Seconds for one page.
# By the backend that the page should choose, Chromium's flags for it.
BACKENDS = {
    "WebGPU": ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),
    "WebAssembly": ("--disable-gpu",),
}
# Each model has the example's interface. Beside it are operators that its file must have.
MODELS = {
    # WebGPU has no kernel for Det, so the value goes to the CPU and back.
    "copies": (
        """(float[1, 3, 32, 32] image) => (float[1, 10] logits)
        <float[3072, 40] dense, int64[4] squares = {1, 10, 2, 2}> {
            flat = Flatten(image)
            product = MatMul(flat, dense)
            matrices = Reshape(product, squares)
            determinants = Det(matrices)
            logits = Neg(determinants)
        }""",
        ("Det", "MemcpyToHost", "MemcpyFromHost"),
    ),
    # The CPU's FusedConv could take in the residual Add, but WebGPU's would ignore it.
    "convolutions": (
        """(float[1, 3, 32, 32] image) => (float[1, 10] logits)
        <float[10, 3, 3, 3] stem, float[10, 1, 3, 3] depthwise, float[10, 10, 1, 1] pointwise,
         float[10] bias> {
            wide = Conv<strides = [2, 2]>(image, stem, bias)
            skip = Relu(wide)
            spread = Conv<group = 10, pads = [1, 1, 1, 1]>(skip, depthwise, bias)
            gated = HardSwish(spread)
            mixed = Conv(gated, pointwise, bias)
            residual = Add(mixed, skip)
            active = Relu(residual)
            pooled = GlobalAveragePool(active)
            logits = Flatten(pooled)
        }""",
        ("Conv",),
    ),
}
# This follows the example's text. It counts dispatches in the browser, whatever the page claims.
COUNTER = """<script>
var dispatches = 0;
const encoder = GPUComputePassEncoder.prototype, dispatch = encoder.dispatchWorkgroups;
encoder.dispatchWorkgroups = function (...sizes) { dispatches++; dispatch.apply(this, sizes); };
</script>"""
# This opens the example from each folder in turn, and posts what it shows.
DRIVER = """<!doctype html><iframe></iframe><script type="module">
const frame = document.querySelector("iframe");
const find = (selector) => frame.contentDocument.querySelector(selector);
for (const folder of FOLDERS) {
  await new Promise((loaded) => { frame.onload = loaded; frame.src = `${folder}/`; });
  while (!find("#result.done, #result.failed")) await new Promise((later) => setTimeout(later, 50));
  const shown = {
    result: find("#result").innerText,
    backend: find("#backend").innerText,
    dispatches: frame.contentWindow.dispatches,
  };
  await fetch("/", { method: "POST", body: JSON.stringify(shown) });
}
</script>"""


@dataclass
class Case:
    """A file to serve, and the scores or a part of the error that the page must show.

    Where it has both, the error is for WebGPU and the scores are for WebAssembly.
    """

    file: bytes | None
    scores: Any = None
    error: str = ""

    def error_on(self, backend: str) -> str:
        return self.error if backend == "WebGPU" or self.scores is None else ""


class Handler(SimpleHTTPRequestHandler):
    """Serves the pages. It is also the browser's proxy for all other hosts, and refuses those."""

    def __init__(self, shown: Queue[str], *arguments: Any, directory: Path) -> None:
        self.shown = shown
        super().__init__(*arguments, directory=directory)

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not self.path.startswith("/"):
            self.send_error(HTTPStatus.FORBIDDEN)
            return False
        return True

    def handle(self) -> None:
        with suppress(ConnectionError):  # The browser is stopped without notice.
            super().handle()

    def do_POST(self) -> None:
        self.shown.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


@contextmanager
def serving(site: Path, shown: Queue[str]) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, shown, directory=site)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def browsing(port: int, profile: Path, flags: tuple[str, ...]) -> Iterator[None]:
    command = [
        *("chromium", "--headless", "--no-first-run", f"--user-data-dir={profile}", *flags),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        # All but the loopback goes to our server, and no name is looked up.
        *(f"--proxy-server=127.0.0.1:{port}", "--disable-quic"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),  # Chromium's sandbox does not start as root.
        *("--enable-logging=stderr", f"http://127.0.0.1:{port}/"),
    ]
    profile.mkdir()
    environment = os.environ | {"HOME": str(profile)}
    with (profile / "log").open("w") as log:
        browser = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield
    except Empty:
        sys.exit(f"No result in {PATIENCE} s. Chromium said:\n{(profile / 'log').read_text()}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()


def write_model(graph: str, path: Path) -> Path:
    """Each value that the graph declares without data becomes a random weight."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {graph}')
    random = np.random.default_rng(0)
    for value in model.graph.value_info:
        shape = [size.dim_value for size in value.type.tensor_type.shape.dim]
        weight = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, value.name))
    onnx.save(model, path)
    return path


def scores_of(source: Path) -> Any:
    return Session(source).run({"image": IMAGE})["logits"][0]


def converted(source: Path, operators: tuple[str, ...] = ()) -> Case:
    target = source.with_suffix(".ort")
    release = WEB_VERSION.rpartition(".")[0]
    ort_convert.to_ort(source, target, provider="webgpu", runtime_version=release)
    config = ort_convert.required_operators(target).config
    if absent := set(operators) - set(re.findall(r"\w+", config)):
        sys.exit(f"{target.name} has no {', '.join(sorted(absent))}, which it is meant to test.")
    return Case(target.read_bytes(), scores_of(source))


def make_cases(example: Path) -> dict[str, Case]:
    cases = {"example": converted(example)}
    for name, (graph, operators) in MODELS.items():
        cases[name] = converted(write_model(graph, example.with_stem(name)), operators)
    for_cpu = example.with_name("for-the-cpu.ort")
    ort_convert.to_ort(example.with_stem("copies"), for_cpu)
    return cases | {
        "for-the-cpu": Case(for_cpu.read_bytes(), cases["copies"].scores, "start a session"),
        "missing": Case(None, error="HTTP 404"),
        "cut-short": Case(example.with_suffix(".ort").read_bytes()[:200], error="start a session"),
        "web-page": Case(b"<!doctype html>", error="other than a .ort file"),
    }


def lay_out(site: Path, cases: dict[str, Case]) -> None:
    page = (ROOT / "examples/web/index.html").read_bytes() + COUNTER.encode()
    modules = web_modules()
    for name, case in cases.items():
        (site / name).mkdir()
        (site / name / "index.html").write_bytes(page)
        (site / name / "node_modules").symlink_to(modules)
        if case.file is not None:
            (site / name / "tiny.ort").write_bytes(case.file)
    (site / "index.html").write_text(DRIVER.replace("FOLDERS", json.dumps(list(cases))))


def is_right(shown: dict[str, Any], case: Case, backend: str) -> bool:
    if error := case.error_on(backend):
        return error in shown["result"]
    if backend not in shown["backend"] or bool(shown["dispatches"]) != (backend == "WebGPU"):
        return False
    scores = np.array(shown["result"].split(), float)
    allowed = TOLERANCE * np.abs(case.scores).max()
    return scores.shape == case.scores.shape and np.allclose(scores, case.scores, 0, allowed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="serve only this file, as the example's model")
    given = parser.parse_args().model
    if not shutil.which("chromium"):
        sys.exit(
            "There is no `chromium` on the PATH. Install it, as by `apt-get install chromium`."
        )
    failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        site = Path(scratch)
        subprocess.run([sys.executable, ROOT / "examples/make_model.py"], cwd=site, check=True)
        tiny = site / "tiny.onnx"
        cases = {"given": Case(given.read_bytes(), scores_of(tiny))} if given else make_cases(tiny)
        lay_out(site, cases)
        for backend, flags in BACKENDS.items():
            posted: Queue[str] = Queue()
            with serving(site, posted) as port, browsing(port, site / backend, flags):
                for name, case in cases.items():
                    shown = json.loads(posted.get(timeout=PATIENCE))
                    error = case.error_on(backend)
                    if is_right(shown, case, backend):
                        scores = f"the right scores, in {shown['dispatches']} dispatches"
                        verdict = "a readable error" if error else scores
                    else:
                        verdict = f"expected {error or case.scores}, but got {shown}"
                        failed = True
                    print(f"{backend}, {name}: {verdict}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
