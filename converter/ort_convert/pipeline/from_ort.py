"""Plan the bytes of an ORT file from another ORT file."""

from contextlib import ExitStack

from ort_convert.errors import UnsupportedModelError, raise_error
from ort_convert.formats.onnx.traces import drop_traces, without_traces
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import check_not_cut_off, read_ort
from ort_convert.formats.supplement.carrying import carried_over
from ort_convert.formats.supplement.restore import Supplement, open_supplement
from ort_convert.graph.model import OrtModel
from ort_convert.graph.streams.payloads import FileRange, Payload, length_of
from ort_convert.graph.streams.source import Source
from ort_convert.graph.streams.spliced import Spliced
from ort_convert.passes.lowering.repairs import repair
from ort_convert.pipeline.encoding import Encoded, from_onnx, node_count
from ort_convert.pipeline.finishing import Lowered, check_and_wire
from ort_convert.pipeline.fitting import check_build
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import temporary_onnx
from ort_convert.target.checks.portability import portability_warnings
from ort_convert.target.checks.stored import check_graph
from ort_convert.target.checks.support import check_support
from ort_convert.target.checks.wiring import wire
from ort_convert.target.checks.wiring_faults import wiring_faults
from ort_convert.target.target import Target


def from_ort(source: Source, options: Options, stack: ExitStack) -> Encoded:
    """The stack keeps a restored source open until the file is written."""
    if not (options.is_level_named or options.weights or options.provider):
        options = options._replace(optimize=None)
    supplement = open_supplement(source)
    needs_source = options.level or options.sizing or options.constant_weights or options.weights
    if needs_source and supplement:
        original = stack.enter_context(temporary_onnx(supplement.pieces(), supplement.side_files))
        return from_onnx(original, options, supplement.traces_left_out)._replace(side_files=())
    file = read_ort(source)
    check_not_cut_off(source, file)
    if needs_source:
        raise UnsupportedModelError(
            "the file is ORT and has no supplement, so there is no source to optimise, to shrink "
            "or to fix sizes in. Run `to-onnx` on it first, and convert the result."
        )
    model, target = file.model, options.target()
    if supplement:
        encoded = _copied(source, supplement, _checked(model, target), options, stack)
    else:
        traces = 0 if options.keep_traces else drop_traces(model)
        warnings = repair(model, target)
        # The check reads the format version and the resolver, which wiring brings up to date.
        lowered = check_and_wire(wire(model, target.release), target, warnings)
        encoded = Encoded(build_file(lowered.model).pieces, lowered, node_count(model), 0, traces)
    check_build(encoded.lowered.model, target, raise_error)
    return encoded


def _checked(model: OrtModel, target: Target) -> Lowered:
    """A model that has a supplement is never repaired, since the supplement would not fit it."""
    check_graph(model, raise_error)
    for fault in wiring_faults(model):
        raise UnsupportedModelError(
            "a minimal build would fail on this part of the file. Add --optimize cpu or "
            "--optimize standard, to convert afresh from the source in the supplement.",
            fault.place,
        )
    releases, warnings = check_support(model, target, raise_error)
    return Lowered(model, releases, warnings + portability_warnings(model))


def _copied(
    source: Source, supplement: Supplement, lowered: Lowered, options: Options, stack: ExitStack
) -> Encoded:
    """A file of ours as it is, less its traces, and less its supplement if that is not wanted."""
    model, traces = lowered.model, supplement.traces_left_out
    traces_in_tables = 0 if options.keep_traces else drop_traces(model)
    supplement_bytes = source.size - supplement.position if options.supplement else 0
    pieces: list[Payload] = [FileRange(source, 0, supplement.position + supplement_bytes)]
    if options.supplement and not options.keep_traces:
        cleaned, found = without_traces(stack.enter_context(temporary_onnx(supplement.pieces())))
        if isinstance(cleaned, Spliced):
            traces += found
            source_map = read_onnx(cleaned).source_map
            pieces = carried_over(supplement, cleaned, source_map, build_file(model), traces)
            supplement_bytes = length_of(pieces[-1])
    elif traces_in_tables:
        pieces, traces = build_file(model).pieces, traces + traces_in_tables
    return Encoded(pieces, lowered, node_count(model), supplement_bytes, traces)
