"""Give each weight the smallest form that is asked for, works in the target, and loses little."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Node
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.walk import node_place
from ort_convert.passes.compressing.applying import STRIP, rehearse, strip_width
from ort_convert.passes.compressing.names import Names
from ort_convert.passes.compressing.recipe import Choice, Form, WeightRecipe
from ort_convert.passes.compressing.rounding import (
    LONGEST_ROW,
    Loss,
    Rounded,
    to_bytes,
    to_halves,
    to_nibbles,
)
from ort_convert.passes.compressing.ties import tied_again
from ort_convert.passes.compressing.uses import Role, WeightUse, has_cache, uses_by_weight
from ort_convert.passes.optimizing.context import CPU, Policy
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.jumps import jumping_values, upstream
from ort_convert.passes.rewriting.noise import Value, home, is_trained
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.running.measures import LEAST_MASK
from ort_convert.target.operators.releases import releases_from
from ort_convert.target.operators.traits import Trait, has

# The mean error that a form may leave, over the mean weight: some four times the usual.
MOST_LOST = {"int4": 0.25, "int8": 0.05, "float16": 0.002}
WAVES = ("Sin", "Cos", "Tan")
JUMPS = "the result reaches an operator that jumps, such as Floor, ArgMax or a comparison"
BLOCK, FAST_BLOCK = 32, 128
MOST_STRIPS = 32
LARGE_FILTERS = 1 << 14  # Fewer weights have little to gain from eight bits, and much to lose.
LARGE_TABLE = 1 << 20  # A smaller table has little to gain from four bits.
SHORTEST_ROW = 16  # Shorter rows spend much on their scales.


class WeightRequest(NamedTuple):
    form: str
    keep_float: Sequence[str]
    names: Names


def choose(root: Editor, policy: Policy, request: WeightRequest) -> WeightRecipe:
    groups = [g for g in tied_again(uses_by_weight(root)) if g[0].role is not Role.SCALES]
    # A product's other inputs come first, since its matrix replaces the node itself.
    groups.sort(key=lambda uses: any(use.role is Role.PRODUCT for use in uses))
    chooser, choices = _Chooser(root, policy, request), []
    for done, uses in enumerate(groups):
        report_progress("shrinking", done / len(groups))
        choices.append(chooser.choose(uses))
    return WeightRecipe(choices, chooser.policy.releases)


class _Chooser:
    def __init__(self, root: Editor, policy: Policy, request: WeightRequest) -> None:
        self.policy, self.request = policy, request
        self.sensitive = upstream(jumping_values(root))
        self.angles = _angles(root)
        self.is_decoder = has_cache(root)
        self.exempt = set[str]().union(*map(request.names.matching, request.keep_float))
        self.replaced: set[Node] = set()

    def choose(self, uses: list[WeightUse]) -> Choice:
        smallest, reason = self._limit(uses)
        reasons = {self.request.form: reason} if reason else {}
        is_half = uses[0].tensor.element == FLOAT16 and not any(use.is_turned for use in uses)
        choice = Choice(uses)
        for form in self._forms(smallest):
            if is_half and form.type_name == "float16":
                reasons.pop(form.type_name, None)
                break
            if not (obstacle := _misfit(form, uses)):
                tried = Choice(uses, form, rounded := self._rounded(form, uses))
                obstacle = _too_lossy(rounded.loss, form.type_name, uses) or self._lack(tried)
            if not obstacle:
                choice = tried
                reasons.pop(form.type_name, None)
                self.replaced.update(use.node for use in uses if _replaces(form, use))
                break
            reasons[form.type_name] = obstacle
        return choice._replace(reason=[*reasons.values()][-1] if reasons else "")

    def _limit(self, uses: list[WeightUse]) -> tuple[str, str]:
        """The smallest type that the weight may take, and why it is no smaller."""
        known = self.request.names.of(uses[0].tensor.payload)
        if not self.exempt.isdisjoint((*known.weights, *known.layers)):
            return "", "--keep-float names it"
        if any(use.role in (Role.EXACT, Role.SCALES) for use in uses):
            return "", "it is an output, or its reader may need it exact"
        if any(use.node in self.replaced for use in uses):
            return "", "its reader has taken another weight in"
        if any(home(use.graph, x) in self.sensitive for use in uses for x in use.node.outputs):
            is_layer = is_trained(uses[0].tensor) and all(u.role is not Role.OTHER for u in uses)
            return "float16" if is_layer else "", JUMPS
        if any(
            use.role in (Role.OTHER, Role.TABLE)
            and home(use.graph, use.node.outputs[0]) in self.angles
            for use in uses
        ):
            return "", "it makes angles, whose error a sine does not scale down"
        return self.request.form, ""

    def _forms(self, smallest: str) -> Iterator[Form]:
        types = ("int4", "int8", "float16")
        for form in Form if smallest else ():
            needs_cpu = form in (Form.MULTIPLIED_BYTES, Form.STRIPS)
            is_allowed = self.policy.level == CPU or not needs_cpu
            if is_allowed and types.index(form.type_name) >= types.index(smallest):
                yield form

    def _rounded(self, form: Form, uses: list[WeightUse]) -> Rounded:
        first = uses[0]
        if form.type_name == "float16":
            return to_halves(first.in_float)
        rows = first.by_rows
        if form is Form.MULTIPLIED_BYTES:
            return to_bytes(rows, not self.policy.target.platform.multiplies_signed_bytes)
        if form is Form.EXPANDED_BYTES:
            return to_bytes(rows, balances=first.role is Role.FILTER)
        # With small blocks, x86 multiplies many rows a third slower than in float. A decoder has
        # few rows, and outliers among its inputs, which the kernel rounds by the same blocks.
        is_fast = not (first.role is Role.TABLE or self.is_decoder) and rows.dims[1] >= FAST_BLOCK
        return to_nibbles(rows, FAST_BLOCK if is_fast else BLOCK)

    def _lack(self, choice: Choice) -> str:
        """What the target lacks for this form. Only four bits may cost the file a release."""
        setback = rehearse(choice, self.policy)
        if not (setback and choice.form is Form.NIBBLES and setback.cause is Cause.RELEASE):
            return setback.text if setback else ""
        if self.policy.target.is_named or not setback.release:
            raise UnsupportedModelError(
                f"{setback.text}, which four-bit weights need. Target release {setback.release} "
                "or later, or use --weights int8.",
                node_place("", choice.uses[0].node),
            )
        releases = self.policy.releases & releases_from(setback.release)
        self.policy = self.policy._replace(releases=releases)
        return self._lack(choice)


def _replaces(form: Form, use: WeightUse) -> bool:
    return use.role is Role.TABLE or form not in (Form.EXPANDED_BYTES, Form.HALVES)


def _misfit(form: Form, uses: list[WeightUse]) -> str:
    """Why a weight with these readers cannot take the form."""
    first, roles = uses[0], {use.role for use in uses}
    count = first.tensor.element_count
    if form is Form.HALVES:
        return ""
    if form is Form.STRIPS:
        is_plain = all(
            use.is_by_column and not use.is_turned and use.tensor.dims == first.tensor.dims
            for use in uses
        )
        if not is_plain or not 2 * STRIP <= count <= MOST_STRIPS * STRIP:
            return "it is no product's matrix, or of no size that gains"
        depth, columns = first.tensor.dims
        fits = 1 < -(-columns // strip_width(depth)) <= 2 * MOST_STRIPS
        return (
            "" if fits and 4 * columns <= MOST_STRIPS * STRIP else "it has too few or many columns"
        )
    if form is Form.NIBBLES:
        if not roles <= {Role.PRODUCT, Role.TABLE}:
            return "only products and tables take four bits"
        if len(roles) > 1:
            return "a table that also scores the result loses too much in four bits"
        if first.role is Role.TABLE and count < LARGE_TABLE:
            return "so small a table has little to gain"
    elif form is Form.MULTIPLIED_BYTES:
        if roles - {Role.TABLE} != {Role.PRODUCT}:
            return "no integer product reads it"
    elif Role.OTHER in roles:
        return "it is no layer's matrix"
    elif first.role is Role.FILTER and count < LARGE_FILTERS:
        return "so small a convolution has little to gain"
    if len({(use.tensor.dims, use.is_by_column) for use in uses}) > 1:
        return "its readers see it in different shapes"
    is_modest = SHORTEST_ROW <= first.row_length <= LONGEST_ROW
    return "" if is_modest else "its rows are too short or too long"


def _too_lossy(loss: Loss, form: str, uses: list[WeightUse]) -> str:
    if not np.isfinite(loss.absolute):
        return f"it holds NaN or infinity, or would overflow in {form}"
    if loss.absolute > MOST_LOST[form]:
        return f"{form} would change its weights by {loss.absolute:.1%} on average"
    if form != "float16" and loss.largest >= LEAST_MASK and any(u.role is Role.TABLE for u in uses):
        return f"it holds masks, beside which {form} would lose the rest of a row"
    return ""


def _angles(root: Editor) -> set[Value]:
    """The values that reach a sine with no layer between."""
    nodes = [(graph, node) for graph in root.walk() for node in graph.nodes()]
    waves = [(graph, node.inputs[0]) for graph, node in nodes if node.operation.label in WAVES]
    layers = {
        (g, x) for g, node in nodes if has(node.operation.label, Trait.WEIGHS) for x in node.outputs
    }
    return upstream(waves, layers)
