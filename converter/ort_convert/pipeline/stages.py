"""From an ONNX model in memory to the model of an ORT file."""

from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, SHRUNK_TO, OnnxModel
from ort_convert.passes.lowering import legalize, resolve
from ort_convert.passes.lowering.sizing import fix_weights
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.pipeline.finishing import Lowered, finish
from ort_convert.pipeline.options import Options
from ort_convert.target.target import Target


def lower(source: OnnxModel, target: Target, options: Options) -> Lowered:
    return lower_draft(drafted(source, target, options), target, options)


def drafted(
    source: OnnxModel, target: Target, options: Options, report: Reporter = raise_error
) -> Draft:
    if options.constant_weights and source.ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
        fix_weights(source.graph)
    draft = resolve(source, target, report, options.sizing)
    if target.is_gpu:
        from ort_convert.passes.lowering.devices import lower_opset

        return lower_opset(draft)
    return draft


def lower_draft(
    draft: Draft, target: Target, options: Options, report: Reporter = raise_error
) -> Lowered:
    # A source that was shrunk before loses its mark: the new file must match that source exactly.
    draft.model.metadata = [entry for entry in draft.model.metadata if entry[0] != SHRUNK_TO]
    if target.build:
        draft.warnings += target.build.warnings
    if options.level or options.weights or target.build:
        from ort_convert.pipeline.rewriting import rewritten  # Plain files skip this import.

        return rewritten(draft, target, options, report)
    legalize(draft, target)
    return finish(draft, target, report)
