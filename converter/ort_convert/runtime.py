"""All that needs ONNX Runtime itself: running a model, and asking a custom operator's types."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.errors import ConvertError, UnsupportedModelError, one_line
from ort_convert.graph.model import Model
from ort_convert.graph.value_types import ValueType, parse_type
from ort_convert.onnx_format.write_model import write_model
from ort_convert.operators.releases import RELEASES
from ort_convert.streams.payloads import joined
from ort_convert.streams.source import StrPath

FATAL_ONLY = 4  # Errors come back as exceptions; the log would only repeat them.
SECONDS_PER_LOOK = 0.1  # How often a waiting thread attends to signals, time limits and progress.
WORKER = "ort-convert runtime"


def require() -> Any:
    """The onnxruntime module."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise ConvertError(
            "this needs ONNX Runtime. Install ort-convert with its `runtime` extra, or run "
            "`pip install onnxruntime`."
        ) from None
    return onnxruntime


def installed_release() -> str | None:
    """As `runtime_version` takes it. None for a release that the catalogue does not describe."""
    release = ".".join(require().__version__.split(".")[:2])
    return release if release in RELEASES else None


@contextmanager
def _refusing(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (ConvertError, OSError):
        raise
    except Exception as error:  # The runtime's errors have no base class of their own.
        raise UnsupportedModelError(
            f"ONNX Runtime cannot {action}: {one_line(error)}. {remedy}".rstrip()
        ) from None


def _utf8(path: Path) -> str:
    """The runtime encodes a path as UTF-8, whatever the locale made of its bytes."""
    return os.fsencode(path).decode()


def _session(
    model: Path | bytes,
    library: StrPath | None,
    optimizes: bool = False,
    entries: Mapping[str, str] | None = None,
    **settings: object,
) -> Any:
    onnxruntime = require()
    options = onnxruntime.SessionOptions()
    usual = {"log_severity_level": FATAL_ONLY, "intra_op_num_threads": 1}
    for name, setting in (usual | settings).items():
        setattr(options, name, setting)
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library is not None:
        options.register_custom_ops_library(_utf8(Path(library).resolve(True)))
    for key, value in (entries or {}).items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(
        model if isinstance(model, bytes) else _utf8(model),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["NchwcTransformer"],  # Its layouts suit only this machine's CPU.
        enable_fallback=False,
    )


def runner(
    path: Path,
    library: StrPath | None,
    optimizes: bool = False,
    data: bytes | None = None,
    on_wait: Callable[[], None] = lambda: None,
    **entries: str,
) -> Callable[[dict[str, Any], float | None], dict[str, Any]]:
    """Load a model, or `data` in its place. The result maps inputs and a time limit to outputs."""
    if data:
        entries["session.model_external_initializers_file_folder_path"] = _utf8(path.parent)

    @_refusing(f"load {path.name}", "Run `validate` on it to see what else is known.")
    def load() -> Any:
        return _session(data or path, library, optimizes, entries)

    session = _interruptibly(load, on_wait)

    def run(feeds: dict[str, Any], seconds: float | None) -> dict[str, Any]:
        options = require().RunOptions()
        options.log_severity_level = FATAL_ONLY
        deadline = time.monotonic() + (seconds or math.inf)

        @_refusing(f"run {path.name}", "")
        def compute() -> dict[str, Any]:
            names = [output.name for output in session.get_outputs()]
            return dict(zip(names, session.run(None, feeds, options), strict=True))

        def watch() -> None:
            options.terminate = time.monotonic() > deadline
            on_wait()

        outputs: dict[str, Any] = _interruptibly(
            compute, watch, stop=lambda: setattr(options, "terminate", True)
        )
        return outputs

    return run


class App(NamedTuple):
    """A model, with the session options of an app: optimisations on, and saved fusions too."""

    path: Path
    kind: str  # "ONNX" or "ORT".
    threads: int
    library: StrPath | None

    def load(self, profile_to: Path | None = None) -> "Timed":
        entries = {"session.load_model_format": self.kind}
        entries["session.enable_saved_runtime_optimizations"] = "1"
        settings: dict[str, object] = {"intra_op_num_threads": self.threads}
        if profile_to:
            settings |= {"enable_profiling": True, "profile_file_prefix": _utf8(profile_to)}
        with _refusing(f"load {self.path.name}", "Run `validate` on it to see what else is known."):
            return Timed(_session(self.path, self.library, True, entries, **settings), self.path)


class Timed(NamedTuple):
    session: Any
    path: Path

    def time(self, feeds: dict[str, Any]) -> float:
        with _refusing(f"run {self.path.name}", ""):
            start = time.perf_counter()
            self.session.run(None, feeds)
            return time.perf_counter() - start

    def end_profile(self) -> Path:
        return Path(self.session.end_profiling())


def _interruptibly(
    work: Callable[[], Any], on_wait: Callable[[], None], stop: Callable[[], None] = lambda: None
) -> Any:
    """Work in another thread, since Python handles no signal while this one is in the runtime."""
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(1, WORKER)
    try:
        outcome = pool.submit(work)
        while wait([outcome], SECONDS_PER_LOOK).not_done:
            on_wait()
    except BaseException:
        stop()
        pool.shutdown(wait=False)
        raise
    pool.shutdown()
    return outcome.result()


def is_busy() -> bool:
    """Whether interrupted work goes on. A run stops only between nodes, and a load not at all."""
    return any(thread.name.startswith(WORKER) for thread in threading.enumerate())


def custom_type_probe(library: StrPath) -> Callable[[Model], list[ValueType]]:
    require()
    Path(library).stat()

    def output_types(model: Model) -> list[ValueType]:
        with _refusing("load this custom operator", "Check the library and the node's inputs."):
            session = _session(joined(write_model(model)), library)
            return [parse_type(output.type) for output in session.get_outputs()]

    return output_types
