"""What `verify --run` adds: the source and the converted file, run on the same inputs."""

from collections.abc import Iterator

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.examining.verifying.doubts import Doubts
from ort_convert.examining.verifying.judging import AccuracyJudge, AccuracyLimits, RoundingJudge
from ort_convert.examining.verifying.locating import located
from ort_convert.examining.verifying.pair import REPLAYED, ModelPair
from ort_convert.findings import Difference, Verification
from ort_convert.graph.model import Graph
from ort_convert.passes.lowering.sizing import fix_sizes
from ort_convert.running.input_sets import InputSets, narrow_inputs, run_within
from ort_convert.running.made_up import missing_inputs
from ort_convert.running.samples import GivenInputs, Samples
from ort_convert.running.session import report_stage

WITH_CASTS = (
    "The file keeps float16 that the CPU has no kernels for. So its graph was run as ONNX, "
    "into which the runtime puts casts."
)


def compare_runs(
    pair: ModelPair, inputs: GivenInputs, limits: AccuracyLimits, locate: bool
) -> Verification:
    """What the runs show. The caller sets `ok` and `identical`."""
    graph = pair.source.graph
    samples = Samples(inputs, graph)
    fix_sizes(graph, pair.options.sizing)
    narrow_inputs(graph, pair.converted.graph)
    report_stage("loading", 0)
    try:
        source = pair.load_source()
    except UnsupportedModelError as error:
        pair.load_converted(is_replayed=False)  # This raises if the file fails too.
        cause = f"The file loads, but its source does not, so nothing was compared. {error}"
        return Verification(False, False, (), (), (), unjudged=(cause,))
    sets = InputSets(pair.source, samples, source)
    rounding, accuracy = RoundingJudge(pair, limits.tolerance), AccuracyJudge(pair, limits)
    doubts = Doubts(pair.source, sets)
    replays = (pair.has_fusions or samples.is_single) and not pair.needs_casts
    manners = ["", f" {REPLAYED}"] if replays else [""]
    for done, manner in enumerate(manners):
        report_stage("comparing", done / len(manners))
        converted = pair.load_converted(is_replayed=bool(manner))
        for number, each in enumerate(sets):
            report_stage("comparing", (done + number / len(sets.labels)) / len(manners))
            try:
                actual = run_within(converted, each.feeds, each.seconds)
            except UnsupportedModelError as error:
                where = f"On the {each.label} inputs{manner}"
                rounding.note(f"{where}, which the source takes, {error}")
                actual = {}
            if not accuracy.applies or limits.tolerance is not None:
                rounding.add(each, actual, manner)
            if pair.has_fusions or not manner:
                accuracy.add(each, actual)
            if not manner:
                doubts.add(each.expected)
        del converted  # Each session holds all the weights.
    judged, causes = rounding.conclude(0 if sets.given else len(sets.labels))
    outputs = doubts.conclude(accuracy.conclude(judged, not sets.made_up), causes)
    notes = [*doubts.notes, *samples.notes, *[WITH_CASTS] * pair.needs_casts, *rounding.notes]
    found = Verification(
        ok=False,
        identical=False,
        differences=tuple(_interface_differences(graph, pair.converted.graph)),
        outputs=outputs,
        notes=(*accuracy.notes(bool(sets.made_up)), *notes),
        input_sets=tuple(sets.labels),
        unjudged=(*doubts.reasons, *limits.unused(outputs)),
        needed_inputs=tuple(doubts.needed),
        by_accuracy=accuracy.applies,
    )
    if locate and accuracy.worst:
        return located(found, pair, accuracy.worst.feeds, is_shrunk=bool(accuracy.form))
    return found


def _interface_differences(source: Graph, converted: Graph) -> Iterator[Difference]:
    """The order counts too, since apps may take inputs and outputs by position."""
    for path, first, second in (
        ("graph.input", missing_inputs(source), missing_inputs(converted)),
        ("graph.output", list(source.outputs), list(converted.outputs)),
    ):
        if first != second:
            lists = " against ".join(f"[{', '.join(map(quote, each))}]" for each in (first, second))
            is_shuffled = sorted(first) == sorted(second)
            yield Difference(path, f"in another order: {lists}" if is_shuffled else lists)
