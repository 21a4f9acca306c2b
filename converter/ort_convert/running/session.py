"""Load and run a model. This is the only module that imports onnxruntime and its plugins."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ort_convert.errors import ConvertError, UnsupportedModelError, one_line
from ort_convert.formats.onnx.write_model import write_model
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.formats import sniff
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Model, OrtModel
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import ValueType, parse_type
from ort_convert.target.facts import Provider
from ort_convert.target.operators.releases import RELEASES

Values = dict[str, Any]  # A run's inputs, outputs or inner values, by name.
FATAL_ONLY = 4  # Errors come back as exceptions, which the runtime's log would only repeat.
POLL_SECONDS = 0.1  # How often a waiting thread attends to signals, time limits and progress.
WORKER = "ort-convert runtime"
NO_DEVICE = (
    "the provider finds no GPU. Install your GPU's driver, and on Linux its Vulkan driver. Without "
    "a GPU, install Mesa's software driver (`apt install mesa-vulkan-drivers`), and set "
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
)
_stage = ContextVar("stage", default=("loading", 0.0))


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


@cache
def devices_of(provider: Provider) -> list[Any]:
    """Add the provider's plugin to the runtime, which allows that only once."""
    try:
        plugin = import_module(provider.plugin)
    except ImportError:
        raise ConvertError(
            f"this needs the provider's plugin. Install ort-convert with its `{provider.name}` "
            f"extra, or run `pip install onnxruntime {provider.plugin.replace('_', '-')}`."
        ) from None
    runtime, name = require(), plugin.get_ep_name()
    with _refusing(f"load {provider.plugin}", "Upgrade onnxruntime."):
        runtime.register_execution_provider_library(
            f"ort-convert {name}", plugin.get_library_path()
        )
    return [device for device in runtime.get_ep_devices() if device.ep_name == name]


def installed_release() -> str | None:
    """The runtime's release, as `runtime_version` takes it. None if the catalogue lacks it."""
    release = ".".join(require().__version__.split(".")[:2])
    return release if release in RELEASES else None


def report_stage(stage: str, share: float) -> None:
    """Report progress, and repeat it while the runtime works, so that a bar stays alive."""
    _stage.set((stage, share))
    report_progress(stage, share)


class Session:
    """A loaded model. In memory, a wired model runs as ORT, and any other as ONNX."""

    def __init__(
        self,
        model: Path | bytes | Model,
        name: str = "the model",
        *,
        library: StrPath | None = None,
        provider: Provider | None = None,  # One that has a plugin, in place of the CPU.
        optimizes: bool = False,  # An app's session optimises, and replays saved fusions.
        is_portable: bool = True,  # A portable session uses no layout of this one kind of CPU.
        is_timed: bool = False,
        threads: int = 1,
        save_to: Path | None = None,  # The runtime writes there the graph that it will run.
        profile_to: Path | None = None,
        entries: Mapping[str, str] = {},
        remedy: str = "Run `validate` on it to see what else is known.",
    ) -> None:
        runtime, self.name = require(), model.name if isinstance(model, Path) else name
        source, kind = loadable(model)
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, threads
        # Apps have an arena, but it would never give back the memory of a run's inner values.
        options.enable_cpu_mem_arena = is_timed
        options.optimized_model_filepath = _utf8(save_to) if save_to else ""
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, _utf8(profile_to)
        if optimizes:
            options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
        else:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for entry in {"session.load_model_format": kind, **entries}.items():
            options.add_session_config_entry(*entry)
        if provider:
            if not devices_of(provider):
                raise ConvertError(NO_DEVICE)
            options.add_provider_for_devices(devices_of(provider)[:1], {})

        @_refusing(f"load {self.name}", remedy)
        def load() -> Any:
            if library is not None:
                options.register_custom_ops_library(_utf8(Path(library).resolve(True)))
            return runtime.InferenceSession(
                source,
                options,
                None if provider else ["CPUExecutionProvider"],
                disabled_optimizers=["NchwcTransformer"] * is_portable,
                enable_fallback=False,
            )

        self.native = load() if is_timed else _interruptibly(load)
        self.native._model_bytes = None  # The runtime keeps this copy only to change providers.

    def run(self, feeds: Values, must_stop: Callable[[], bool] = lambda: False) -> Values:
        """The outputs. The run fails as soon as `must_stop` says so."""
        options = require().RunOptions()
        options.log_severity_level = FATAL_ONLY

        @_refusing(f"run {self.name}")
        def compute() -> Values:
            names = [output.name for output in self.native.get_outputs()]
            return dict(zip(names, self.native.run(None, feeds, options), strict=True))

        return dict(_interruptibly(compute, must_stop, lambda: setattr(options, "terminate", True)))

    def time(self, feeds: Values, clock: Callable[[], float] = time.perf_counter) -> float:
        """The seconds of one run, in the caller's thread."""
        with _refusing(f"run {self.name}"):
            start = clock()
            self.native.run(None, feeds)
            return clock() - start


def loadable(model: Path | bytes | Model) -> tuple[str | bytes, str]:
    """What the runtime takes for a model, and its format, which a file's suffix may belie."""
    if isinstance(model, OrtModel):
        file = build_file(model)
        return joined([file.tables, *file.weights]), "ORT"
    if isinstance(model, Model):
        model = model.with_graph(model.graph, model.opsets)
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FREE_INITIALIZERS)
        return joined(write_model(model)), "ONNX"
    if isinstance(model, bytes):
        return model, (sniff(model) or "onnx").upper()
    with open(model, "rb") as stream:
        return _utf8(model), (sniff(stream.read(8)) or "onnx").upper()


def _utf8(path: Path) -> str:
    """The runtime encodes a path as UTF-8, whatever the locale made of its bytes."""
    return os.fsencode(path).decode()


@contextmanager
def _refusing(action: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The runtime's errors have no base class of their own.
        if "Failed to get a WebGPU adapter" in str(error):  # The GPU has no driver.
            raise ConvertError(NO_DEVICE) from None
        raise UnsupportedModelError(
            f"ONNX Runtime cannot {action}: {one_line(error)}. {remedy}".rstrip()
        ) from None


def _interruptibly(
    work: Callable[[], Any],
    must_stop: Callable[[], bool] = lambda: False,
    stop: Callable[[], None] = lambda: None,
) -> Any:
    """Work in another thread, since Python handles no signal while its own is in the runtime."""
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(1, WORKER)
    try:
        outcome = pool.submit(work)
        while wait([outcome], POLL_SECONDS).not_done:
            report_progress(*_stage.get())
            if must_stop():
                stop()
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
    """A function that asks the runtime for the output types of a model of one custom operator."""
    require()
    Path(library).stat()

    def output_types(model: Model) -> list[ValueType]:
        remedy = "Check the library and the node's inputs."
        session = Session(model, "this custom operator", library=library, remedy=remedy)
        return [parse_type(output.type) for output in session.native.get_outputs()]

    return output_types
