"""What `verify --run` adds: the source and the converted file, run on the same inputs."""

from collections.abc import Iterator, Sequence

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.examining.verifying.doubts import Doubts
from ort_convert.examining.verifying.gating import AccuracyJudge, AccuracyLimits
from ort_convert.examining.verifying.judging import RoundingJudge
from ort_convert.examining.verifying.locating import located
from ort_convert.examining.verifying.pair import REPLAYED, ModelPair
from ort_convert.findings import Difference, Verification
from ort_convert.graph.model import Graph
from ort_convert.passes.lowering.sizing import fix_sizes
from ort_convert.running.dataflow import durations
from ort_convert.running.input_sets import InputSets, narrow_inputs, run_within
from ort_convert.running.made_up import missing_inputs
from ort_convert.running.samples import GivenInputs, Samples
from ort_convert.running.session import Values, report_stage

WITH_CASTS = (
    "The file keeps float16 that the CPU has no kernels for. So its graph was run as ONNX, "
    "into which the runtime puts casts."
)
PROVIDER_SLOWDOWN = 100  # A provider compiles its shaders, and may run on a software driver.
IN_STEP = "Where the file rounds a few durations the other way, it is given those of the source."


def compare_runs(
    pair: ModelPair,
    inputs: GivenInputs,
    limits: AccuracyLimits,
    patterns: Sequence[str],
    locate: bool,
) -> Verification:
    """What the runs show. The caller sets `ok` and `identical`."""
    graph = pair.source.graph
    rounding = RoundingJudge(pair, limits.tolerance)
    accuracy = AccuracyJudge(pair, limits, patterns)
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
    lacks_samples = bool(pair.form and sets.made_up and sets.labels)
    by_rounding = not (accuracy.applies and limits.tolerance is None) and not lacks_samples
    is_in_step = bool(pair.form and not lacks_samples and durations(pair.source))
    left_out = set(graph.outputs) - accuracy.outputs.keys()
    doubts = Doubts(pair.source, sets)
    replays = (pair.has_fusions or samples.is_single) and not pair.needs_casts
    manners = ["", f" {REPLAYED}"] if replays else [""]
    for done, manner in enumerate(manners):
        report_stage("comparing", done / len(manners))
        converted = pair.load_converted(is_replayed=bool(manner))
        for number, each in enumerate(sets):
            report_stage("comparing", (done + number / len(sets.labels)) / len(manners))
            try:
                if is_in_step:
                    actual = pair.run_in_step(each.feeds, bool(manner) and pair.has_fusions)
                else:
                    seconds = each.seconds * (PROVIDER_SLOWDOWN if pair.provider else 1)
                    actual = run_within(converted, each.feeds, seconds)
            except UnsupportedModelError as error:
                where = f"On the {each.label} inputs{manner}"
                rounding.note(f"{where}, which the source takes, {error}")
                actual = {}
            each = each._replace(expected=_without(each.expected, left_out))
            actual = _without(actual, left_out)
            if by_rounding:
                rounding.add(each, actual, manner)
            if pair.has_fusions or not manner or not actual:
                accuracy.add(each, actual)
            if not manner:
                doubts.add(each.expected)
        del converted  # Each session holds all the weights.
    judged, causes = rounding.conclude(0 if sets.given else len(sets.labels))
    if lacks_samples:
        doubts.ask_for_samples(pair.form)
    results = accuracy.only_faults() if lacks_samples else accuracy.conclude(judged)
    outputs = doubts.conclude(results, causes)
    notes = [*[WITH_CASTS] * pair.needs_casts, *[IN_STEP] * is_in_step, *rounding.notes]
    found = Verification(
        ok=False,
        identical=False,
        differences=tuple(_interface_differences(graph, pair.converted.graph)),
        outputs=outputs,
        notes=(*doubts.notes, *samples.notes, *notes),
        input_sets=tuple(sets.labels),
        unjudged=(*doubts.reasons, *accuracy.doubts(outputs)),
        needed_inputs=tuple(doubts.needed),
        by_accuracy=accuracy.applies,
    )
    if locate and accuracy.worst:
        return located(found, pair, accuracy.worst.feeds, is_shrunk=bool(pair.form))
    return found


def _without(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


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
