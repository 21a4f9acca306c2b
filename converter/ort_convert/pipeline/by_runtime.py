"""The levels `fixed` and `runtime`: ONNX Runtime optimises, and we write its result again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ort_convert import runtime
from ort_convert.checks.support import needs_arm
from ort_convert.checks.tensors import dense_length
from ort_convert.errors import ConvertError, LimitError, UnsupportedModelError, quote
from ort_convert.graph.model import Model, OnnxModel
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs, defined_names
from ort_convert.lowering import resolve
from ort_convert.lowering.sizing import fix_sizes
from ort_convert.operators.target import Target
from ort_convert.pipeline.encoding import Encoded, from_onnx, node_count, rewritten, side_paths
from ort_convert.pipeline.growth import growth_warnings
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from ort_convert.storage.atomic import staged
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import SIZE_LIMIT, FileRange
from ort_convert.streams.source import Source, open_source

FLOAT16_WARNING = (
    "The runtime's optimiser would cast float16 to float32, so the model is optimised with "
    "--optimize standard instead."
)
OFF_ARM_WARNING = (
    "On this machine the runtime's optimiser writes nodes that only ARM runs, so ort-convert's own "
    "optimiser is used instead. To keep those nodes, convert for the target platform arm."
)
ARM_ONLY_WARNING = (
    "The file has nodes that only ARM runs, and those in float16 need a CPU and a build with "
    "float16 arithmetic. `to-ort --optimize cpu` writes a file that runs everywhere."
)
MADE_BY_OPTIMISER = "the runtime's optimiser made this, and the model converts without --optimize."


@contextmanager
def optimized_by_runtime(source: Source, target: Target, options: Options) -> Iterator[Encoded]:
    file = model, source_map = read_onnx(source)
    source_map.check_external_data()
    _check_limits(model, target)
    level = str(options.optimize)
    settings = options.session_settings()._replace(dims=_named_sizes(model, target, options))
    with TemporaryDirectory() as scratch:
        theirs, ours = Path(scratch, "theirs.ort"), Path(scratch, "ours.ort")
        try:
            mode = "save" if level == "runtime" else None
            runtime.optimize(source, theirs, settings, mode)
            with open_source(theirs) as optimized, staged() as staging:
                stored = read_ort(optimized).model
                is_arm_only = needs_arm(stored, target)
                if falls_back := target.allow_unsupported and _widens_float16(model, stored):
                    encoded = from_onnx(source, target, options._replace(optimize="standard"))
                    warnings = [FLOAT16_WARNING]
                elif falls_back := is_arm_only and not target.is_arm:
                    encoded = from_onnx(source, target, _with_own_optimizer(options))
                    warnings = [OFF_ARM_WARNING]
                else:
                    encoded = rewritten(stored, target)
                    result = encoded.lowered.model
                    warnings = growth_warnings(file, source.size, result, encoded.size, level)
                    warnings += [ARM_ONLY_WARNING] * is_arm_only
                encoded.lowered.warnings.extend(warnings)
                size = staging.write(ours, encoded.pieces)
            if not falls_back:
                runtime.check_loads(ours, options.custom_op_library)
        except ConvertError as error:
            # Our own refusal of the source, if there is one, names the place and the remedy.
            lower(model, target)
            if not error.place:
                raise
            raise type(error)(f"{MADE_BY_OPTIMISER} {error.cause}", error.place) from None
        with open_source(ours) as checked:
            yield encoded._replace(
                pieces=[FileRange(checked, 0, size)],
                nodes_before=node_count(model),
                side_files=side_paths(source, source_map),
            )


def _check_limits(model: OnnxModel, target: Target) -> None:
    """The runtime has none. It takes some models that we refuse for other causes."""

    def stop_at_limit(error: ConvertError) -> None:
        if isinstance(error, LimitError):
            raise error

    try:
        graph = resolve(model, target._replace(repacks=True), stop_at_limit).model.graph
    except ConvertError as error:
        return stop_at_limit(error)
    sparse = (tensor for inner in all_graphs(graph) for tensor in inner.sparse_initializers)
    if (size := sum(map(dense_length, sparse))) > SIZE_LIMIT:
        raise LimitError(
            f"the runtime's optimiser would make the sparse tensors dense, with {size:,} bytes, "
            "and the limit is 2 GiB. Use --optimize cpu or standard."
        )


def _with_own_optimizer(options: Options) -> Options:
    """Our level that is nearest to the runtime's. Its float16 kernels cannot be switched off."""
    stays_standard = options.optimize == "runtime" or options.optimization_level == "basic"
    level = "standard" if stays_standard or options.allow_unsupported else "cpu"
    is_disabled = options.optimization_level == "disable"
    return options._replace(optimize=None if is_disabled else level, supplement=False)


def _named_sizes(model: OnnxModel, target: Target, options: Options) -> dict[str, int]:
    """The runtime fixes a size by its name only."""
    if not options.sizing:
        return {}
    graph = model.graph
    declared = {name: shape_of(graph.types.get(name)) for name in graph.inputs}
    sizes = fix_sizes(graph, options.sizing)
    for name, shape in declared.items():
        by_name = shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in shape)
        if by_name != shape_of(graph.types.get(name)):
            raise UnsupportedModelError(
                f"the runtime's optimiser fixes sizes by name, and the names of {quote(name)} do "
                "not give that shape. Use --optimize cpu or standard."
            )
    resolve(model, target._replace(repacks=True), sizing=options.sizing._replace(is_shared=True))
    return sizes


def _widens_float16(source: Model, optimized: Model) -> bool:
    """The runtime's casts cannot be switched off. It names the values that it widens."""

    def widened(model: Model) -> set[str]:
        names = (name for graph in all_graphs(model.graph) for name in defined_names(graph))
        return {name for name in names if name.startswith("InsertedPrecisionFreeCast_")}

    return bool(widened(optimized) - widened(source))
