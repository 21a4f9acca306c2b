"""The last two stages of every conversion to ORT: check a model against its target, and wire it."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.model import Model, OrtModel
from ort_convert.graph.walk import all_graphs, make_node_names_unique
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.results import Calibration, StoredWeight
from ort_convert.target.checks.limits import fit_limits
from ort_convert.target.checks.portability import portability_warnings
from ort_convert.target.checks.support import check_support
from ort_convert.target.checks.wiring import wire
from ort_convert.target.operators.releases import Releases
from ort_convert.target.target import Target

if TYPE_CHECKING:
    from ort_convert.passes.optimizing.unoptimized import LeftNode


class Lowered(NamedTuple):
    """The model that an ORT file will hold, and what the report says about it."""

    model: OrtModel
    releases: Releases  # The releases that can run the model on the CPU.
    warnings: list[str]
    optimizations: Mapping[str, int] = {}  # How often each rule has fired.
    notes: Sequence[str] = ()  # Advice, where nothing is wrong.
    left: Sequence["LeftNode"] = ()  # The nodes that rules gave up on, with the reasons.
    touched: Mapping[int, Collection[str]] = {}  # Per node of the source, the rules that took it.
    weights: Sequence[StoredWeight] = ()
    calibration: Calibration | None = None


def finish(draft: Draft, target: Target, report: Reporter, is_guarded: bool = False) -> Lowered:
    """A file for a GPU gets its copies. A guarded one does not load there if it would be wrong."""
    if not (target.is_gpu or is_guarded):
        return check_and_wire(draft.model, target, draft.warnings, report)
    from ort_convert.passes.lowering import devices

    if target.is_gpu:
        agreeing = devices.add_copies(draft, target, report)
        lowered = check_and_wire(draft.model, target, draft.warnings, report)
        devices.complete_resolver(lowered.model)
        return lowered._replace(releases=lowered.releases & agreeing)
    key = devices.guard(draft, target)
    lowered = check_and_wire(draft.model, target, draft.warnings, report)
    lowered.model.resolver |= {key: {}} if key else {}
    return lowered


def check_and_wire(
    model: Model, target: Target, warnings: list[str], report: Reporter = raise_error
) -> Lowered:
    releases, doubts = check_support(model, target, report)
    warnings = warnings + doubts + portability_warnings(model)
    for graph in all_graphs(model.graph):
        make_node_names_unique(graph.nodes)
    wired = wire(model, target.release)
    return Lowered(wired, releases, warnings + fit_limits(wired, report))
