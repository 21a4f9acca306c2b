"""Open examples/web in headless Firefox, and compare the scores that it shows with the source's.

The model is converted at each level. A file that is missing, cut short or a web page must give a
readable error. Needs npm, and micromamba unless Firefox is on the PATH. Exits 1 on a failure.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, Queue
from typing import Any

import numpy as np

import ort_convert
from ort_convert.running.session import Session
from scripts.check.runtimes import WEB_VERSION, web_modules
from scripts.common.wheels import from_conda_forge

ROOT = Path(__file__).resolve().parents[2]
IMAGE = (np.arange(3 * 32 * 32, dtype=np.float32) % 251 / 256).reshape(1, 3, 32, 32)  # The page's.
TOLERANCE = 1e-4  # The scores are up to about 20, and WebAssembly sums in another order.
PATIENCE = 60  # Seconds for one page.
# Opens the unchanged example from each folder in turn, and posts what it shows.
DRIVER = """<!doctype html><iframe></iframe><script type="module">
const frame = document.querySelector("iframe");
for (const folder of FOLDERS) {
  await new Promise((loaded) => { frame.onload = loaded; frame.src = `${folder}/`; });
  let result;
  while (!(result = frame.contentDocument.querySelector("#result.done, #result.failed"))) {
    await new Promise((later) => setTimeout(later, 50));
  }
  await fetch("/", { method: "POST", body: result.innerText });
}
</script>"""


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


def find_firefox() -> tuple[str, dict[str, str]]:
    """The program, and what it needs in its environment."""
    if installed := shutil.which("firefox") or shutil.which("firefox-esr"):
        return installed, {}
    # The package does not name the libraries that it needs, even without a screen.
    libraries = ("gtk3", "alsa-lib", "dbus", "xorg-libxtst")
    prefix = from_conda_forge(ROOT / ".tools/firefox", "firefox", *libraries)
    return str(prefix / "bin/firefox"), {"LD_LIBRARY_PATH": str(prefix / "lib")}


def preferences(port: int) -> dict[str, str | int]:
    """Send all but the loopback to our server, with no way round it and no name lookups."""
    return {
        "network.proxy.type": 1,
        "network.proxy.http": "127.0.0.1",
        "network.proxy.http_port": port,
        "network.proxy.ssl": "127.0.0.1",
        "network.proxy.ssl_port": port,
        "network.proxy.allow_bypass": False,
        "network.proxy.failover_direct": False,
        "network.dns.disabled": True,
        "network.trr.mode": 5,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "datareporting.policy.dataSubmissionEnabled": False,
    }


@contextmanager
def browsing(port: int, profile: Path) -> Iterator[None]:
    firefox, needs = find_firefox()
    profile.mkdir()
    (profile / "user.js").write_text(
        "".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in preferences(port).items())
    )
    environment = os.environ | needs | {"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1"}
    subprocess.run([firefox, "--version"], env=environment, check=True)
    command = [firefox, "--headless", "--no-remote", "--profile", str(profile)]
    with (profile / "log").open("w") as log:
        browser = subprocess.Popen(
            [*command, f"http://127.0.0.1:{port}/"],
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    except Empty:
        sys.exit(f"No result in {PATIENCE} s. Firefox said:\n{(profile / 'log').read_text()}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()


def make_cases(source: Path) -> dict[str, tuple[bytes | None, str | None]]:
    """By name, the file to serve and a part of the error that the page must show, if any."""
    cases: dict[str, tuple[bytes | None, str | None]] = {}
    target = source.with_suffix(".ort")
    release = WEB_VERSION.rpartition(".")[0]
    for level in ("none", "standard", "cpu"):
        ort_convert.to_ort(
            source, target, optimize=level, runtime_version=release, target_platform="web"
        )
        cases[level] = target.read_bytes(), None
    return cases | {
        "missing": (None, "HTTP 404"),
        "cut-short": (target.read_bytes()[:200], "Could not start a session"),
        "web-page": (b"<!doctype html>", "other than a .ort file"),
    }


def shows_scores(text: str, expected: Any) -> bool:
    try:
        scores = np.array(text.split(), float)
    except ValueError:
        return False
    return scores.shape == expected.shape and np.allclose(scores, expected, rtol=0, atol=TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="serve only this file, as the example's model")
    given = parser.parse_args().model
    modules = web_modules()
    failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        site = Path(scratch)
        subprocess.run([sys.executable, ROOT / "examples/make_model.py"], cwd=site, check=True)
        source = site / "tiny.onnx"
        expected = Session(source).run({"image": IMAGE})["logits"][0]
        cases = {"given": (given.read_bytes(), None)} if given else make_cases(source)
        for name, (model, _) in cases.items():
            (site / name).mkdir()
            shutil.copy(ROOT / "examples/web/index.html", site / name)
            (site / name / "node_modules").symlink_to(modules)
            if model is not None:
                (site / name / "tiny.ort").write_bytes(model)
        (site / "index.html").write_text(DRIVER.replace("FOLDERS", json.dumps(list(cases))))
        shown: Queue[str] = Queue()
        with serving(site, shown) as port, browsing(port, site / "profile"):
            for name, (_, error) in cases.items():
                text = shown.get(timeout=PATIENCE)
                if error in text if error else shows_scores(text, expected):
                    print(f"{name}: {'a readable error' if error else 'the right scores'}")
                else:
                    print(f"{name}: expected {error or expected}, but the page shows\n{text}")
                    failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
