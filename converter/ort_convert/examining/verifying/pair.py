"""The source and the converted file, and the forms in which they are run."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from ort_convert.errors import naming
from ort_convert.examining.inspecting.weights import Weights, mapped
from ort_convert.examining.verifying.exact import rounds_input, weight_count
from ort_convert.examining.verifying.feeds import Feeds
from ort_convert.examining.verifying.inner import Inner
from ort_convert.examining.verifying.running import Run
from ort_convert.examining.verifying.sessions import Sessions
from ort_convert.examining.verifying.twins import Twins
from ort_convert.formats.onnx.write_model import write_model
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Model
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.lowering import legalize, resolve
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import decode
from ort_convert.running.session import installed_release
from ort_convert.target.checks.support import lacks_float16_casts
from ort_convert.target.checks.wiring import wire
from ort_convert.target.operators.saved_fusions import saved_fusions

REPLAYED = "with its saved fusions replayed"


class Pair:
    """Both files must stay open, since weights are read from them on demand."""

    def __init__(self, original: Source, file: Source, sessions: Sessions) -> None:
        assert original.path and file.path
        self.original, self.file, self.sessions = original, file, sessions
        self._source_path, self._file_path = original.path, file.path
        self.source, self.stored = read_onnx(original).model, read_ort(file).model
        self.constants = Weights(self.source.graph, original, mapped(original.path))
        self.has_fusions = any(map(saved_fusions, all_graphs(self.stored.graph)))
        self.needs_casts = lacks_float16_casts(self.stored)
        self._rounded: set[int] | None = None

    def load_source(self) -> Run:
        return self.sessions.load(self._source_path, "ONNX")

    def load_converted(self, is_replayed: bool) -> Run:
        if self.needs_casts:
            return self.sessions.load(self._file_path, "ONNX", self._as_onnx())
        if not is_replayed:
            return self.sessions.load(self._file_path, "ORT")
        with naming(REPLAYED):
            return self.sessions.load(self._file_path, "ORT", optimizes=True)

    def twins(self, feeds: Feeds, is_replayed: bool = False, is_exact: bool = True) -> Twins:
        converted = self._replayed if is_replayed else self._converted
        return Twins(self._inner_source, converted, feeds, is_exact)

    def rounded_by_default(self) -> set[int]:
        """The weight counts of the products whose input a default session of the source rounds."""
        if self._rounded is None:
            model = read_onnx(self._as_run(self._source_path, "ONNX")).model
            nodes = (node for graph in all_graphs(model.graph) for node in graph.nodes)
            self._rounded = set(map(weight_count, filter(rounds_input, nodes)))
        return self._rounded

    @cached_property
    def _inner_source(self) -> Inner:
        return self._opened(self.original, self._source_path)

    @cached_property
    def _converted(self) -> Inner:
        if self.needs_casts:
            return self._opened(Source.of_bytes(self._as_onnx()), self._file_path)
        return Inner(self.stored, self._load_tables)

    @cached_property
    def _replayed(self) -> Inner:
        return Inner(read_ort(self._as_run(self._file_path, "ORT")).model, self._load_tables)

    def _opened(self, onnx_file: Source, path: Path) -> Inner:
        """With the casts that the runtime adds, so that float16 hides no value's last bits."""
        library = self.sessions.library
        options = Options(runtime_version=installed_release(), custom_op_library=library)
        target = options._replace(optimize=None).target()
        draft = resolve(read_onnx(onnx_file).model, target._replace(repacks=True))
        legalize(draft, target)
        draft.model.ir_version = max(draft.model.ir_version, FIRST_IR_WITH_FREE_INITIALIZERS)
        return Inner(
            draft.model, lambda m: self.sessions.load(path, "ONNX", joined(write_model(m)))
        )

    def _load_tables(self, model: Model) -> Run:
        file = build_file(wire(model))
        return self.sessions.load(self._file_path, "ORT", joined([file.tables, *file.weights]))

    def _as_onnx(self) -> bytes:
        return joined(decode(self.file, portable=False, optimized=True).pieces)

    def _as_run(self, path: Path, kind: str) -> Source:
        """What a session with all optimisations makes of a file."""
        with TemporaryDirectory() as scratch:
            saved = Path(scratch, f"optimised.{kind.lower()}")
            self.sessions.load(path, kind, save_to=saved, optimizes=True)
            return Source.of_bytes(saved.read_bytes())
