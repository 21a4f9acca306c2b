"""All that needs ONNX Runtime itself: running a model, and asking a custom operator's types."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.errors import ConvertError, UnsupportedModelError, one_line
from ort_convert.formats.onnx.write_model import write_model
from ort_convert.graph.model import Model
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import ValueType, parse_type
from ort_convert.target.operators.releases import RELEASES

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


class Setup(NamedTuple):
    """A model, and how to load it."""

    path: Path
    kind: str  # "ONNX" or "ORT".
    library: StrPath | None = None
    optimizes: bool = False  # As an app's session does, and with the saved fusions too.
    threads: int = 1


def _session(setup: Setup, data: bytes | None = None, **settings: object) -> Any:
    """`data` stands in for the file."""
    onnxruntime = require()
    options = onnxruntime.SessionOptions()
    usual = {"log_severity_level": FATAL_ONLY, "intra_op_num_threads": setup.threads}
    for name, setting in (usual | settings).items():
        setattr(options, name, setting)
    options.add_session_config_entry("session.load_model_format", setup.kind)
    if setup.optimizes:
        options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if setup.library is not None:
        options.register_custom_ops_library(_utf8(Path(setup.library).resolve(True)))
    return onnxruntime.InferenceSession(
        data or _utf8(setup.path),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["NchwcTransformer"],  # Its layouts suit only this machine's CPU.
        enable_fallback=False,
    )


def _loaded(setup: Setup, data: bytes | None = None, **settings: object) -> Any:
    with _refusing(f"load {setup.path.name}", "Run `validate` on it to see what else is known."):
        return _session(setup, data, **settings)


def runner(
    setup: Setup, data: bytes | None, save_to: Path | None, on_wait: Callable[[], None]
) -> Callable[[dict[str, Any], float | None], dict[str, Any]]:
    """Load a model, or `data` in its place. The result maps inputs and a time limit to outputs.

    With `save_to`, the runtime also writes the graph that it will run.
    """
    # An arena would keep the memory of all outputs, which may be every inner value, for good.
    settings: dict[str, object] = {"enable_cpu_mem_arena": False}
    if save_to:
        settings["optimized_model_filepath"] = _utf8(save_to)
    session = _interruptibly(lambda: _loaded(setup, data, **settings), on_wait)

    def run(feeds: dict[str, Any], seconds: float | None) -> dict[str, Any]:
        deadline = time.monotonic() + (seconds or math.inf)

        def is_over() -> bool:
            on_wait()
            return time.monotonic() > deadline

        return _run(session, setup.path, feeds, is_over)

    return run


def _run(
    session: Any, path: Path, feeds: dict[str, Any], is_over: Callable[[], bool]
) -> dict[str, Any]:
    """It fails as soon as `is_over` says so."""
    options = require().RunOptions()
    options.log_severity_level = FATAL_ONLY

    @_refusing(f"run {path.name}", "")
    def compute() -> dict[str, Any]:
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, feeds, options), strict=True))

    outputs: dict[str, Any] = _interruptibly(
        compute,
        on_wait=lambda: setattr(options, "terminate", is_over()),
        stop=lambda: setattr(options, "terminate", True),
    )
    return outputs


class Timed:
    """A session whose runs are timed. With `profile_to`, the runtime also times each node."""

    def __init__(self, setup: Setup, profile_to: Path | None = None) -> None:
        prefix = _utf8(profile_to or Path())
        self.path = setup.path
        self.session = _loaded(setup, enable_profiling=bool(profile_to), profile_file_prefix=prefix)

    def time(self, feeds: dict[str, Any]) -> float:
        with _refusing(f"run {self.path.name}", ""):
            start = time.perf_counter()
            self.session.run(None, feeds)
            return time.perf_counter() - start

    def run_unless(self, feeds: dict[str, Any], must_stop: Callable[[], bool]) -> bool:
        """Whether the run has reached its end."""
        try:
            if not must_stop():
                _run(self.session, self.path, feeds, must_stop)
                return True
        except UnsupportedModelError:
            if not must_stop():
                raise
        return False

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
            session = _session(Setup(Path(), "ONNX", library), joined(write_model(model)))
            return [parse_type(output.type) for output in session.get_outputs()]

    return output_types
