"""The source and the converted file, and the forms in which they are run."""

from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ort_convert.errors import naming
from ort_convert.examining.inspecting.weights import Weights, mapped
from ort_convert.examining.verifying.twins import Twins, made_exact, rounds_input, weight_count
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.model import SHRUNK_TO
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs, all_nodes
from ort_convert.passes.lowering import legalize, resolve
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import decode
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.noise import random_nodes, repeatable
from ort_convert.running.session import Session, Values, installed_release
from ort_convert.target.checks.support import lacks_float16_casts
from ort_convert.target.facts import WITH_PLUGIN
from ort_convert.target.operators.saved_fusions import saved_fusions

REPLAYED = "with its saved fusions replayed"


class ModelPair:
    """Both files must stay open, since weights are read from them on demand.

    Unless `options_made_file`, the options give only the sizes, custom operators and provider.
    """

    def __init__(self, original: Source, file: Source, options: Options, options_made_file: bool):
        assert original.path and file.path
        self.original, self._file = original, file
        self.options, self.options_made_file = options, options_made_file
        self._source_path, self._file_path = original.path, file.path
        self._library = options.custom_op_library
        self.source, self.converted = read_onnx(original).model, read_ort(file).model
        self.constants = Weights(self.source.graph, original, mapped(original.path))
        self.has_fusions = any(map(saved_fusions, all_graphs(self.converted.graph)))
        self.provider = WITH_PLUGIN.get(options.provider or "")
        self._loading: dict[str, Any] = {"library": self._library, "provider": self.provider}
        self.needs_casts = not self.provider and lacks_float16_casts(self.converted)
        self._draws = {node.outputs[0] for node in random_nodes(self.converted)}
        self.form = dict(self.converted.metadata).get(SHRUNK_TO, "")  # Empty unless it is lossy.
        self._made_exact = lru_cache(2)(made_exact)

    def load_source(self) -> Session:
        if self._draws:
            return self._inner_source.session()
        return Session(self._source_path, library=self._library)

    def load_converted(self, is_replayed: bool) -> Session:
        options: dict[str, Any] = self._loading | {"optimizes": is_replayed}
        with naming(REPLAYED * is_replayed):
            if self._draws and self.needs_casts:
                return self._inner_converted.session()
            if self._draws:
                return repeatable(self.converted, self._file_path.name, **options)
            model = self._as_onnx() if self.needs_casts else self._file_path
            return Session(model, self._file_path.name, **options)

    def run_in_step(self, feeds: Values, is_replayed: bool) -> Values:
        converted = self._inner_replayed if is_replayed else self._inner_converted
        return converted.run_in_step(self._inner_source, feeds)

    @cached_property
    def has_other_noise(self) -> bool:
        """Whether the file's random nodes have other names than the source's, so other seeds."""
        theirs = random_nodes(self._inner_source.model) if self._draws else ()
        return not self._draws <= {node.outputs[0] for node in theirs}

    def twins(self, feeds: Values, is_replayed: bool = False, is_exact: bool = True) -> Twins:
        converted = self._inner_replayed if is_replayed else self._inner_converted
        form = self._made_exact if is_exact else lambda model: model
        return Twins(self._inner_source, converted, feeds, form)

    @cached_property
    def rounded_by_default(self) -> set[int]:
        """The weight counts of the products whose input a default session of the source rounds."""
        nodes = all_nodes(read_onnx(self._optimized(self._source_path, "onnx")).model.graph)
        return {weight_count(node) for node in nodes if rounds_input(node)}

    @cached_property
    def _inner_source(self) -> InnerValues:
        return self._with_casts(self.original, self._source_path)

    @cached_property
    def _inner_converted(self) -> InnerValues:
        if self.needs_casts:
            return self._with_casts(Source.of_bytes(self._as_onnx()), self._file_path)
        return InnerValues(self.converted, self._file_path.name, **self._loading)

    @cached_property
    def _inner_replayed(self) -> InnerValues:
        if self.provider:  # The saved fusions are for the CPU's nodes only.
            return self._inner_converted
        model = read_ort(self._optimized(self._file_path, "ort")).model
        return InnerValues(model, self._file_path.name, **self._loading)

    def _with_casts(self, onnx_file: Source, path: Path) -> InnerValues:
        """A model with the casts that the runtime adds, so that float16 hides no last bits."""
        options = Options(runtime_version=installed_release(), custom_op_library=self._library)
        target = options._replace(optimize=None).target()
        draft = resolve(read_onnx(onnx_file).model, target._replace(repacks=True))
        legalize(draft, target)
        return InnerValues(draft.model, path.name, library=self._library)

    def _as_onnx(self) -> bytes:
        return joined(decode(self._file, portable=False, optimized=True).pieces)

    def _optimized(self, path: Path, suffix: str) -> Source:
        """What a session with all optimisations makes of a file."""
        with TemporaryDirectory() as scratch:
            saved = Path(scratch, f"optimised.{suffix}")
            Session(path, library=self._library, optimizes=True, save_to=saved)
            return Source.of_bytes(saved.read_bytes())
