"""Give each weight the smallest form that is asked for, works in the target, and loses little."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Node
from ort_convert.graph.streams.payloads import Payload
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.walk import node_place
from ort_convert.passes.compressing.applying import STRIP, rehearse, strip_width
from ort_convert.passes.compressing.bounds import BoundedValues
from ort_convert.passes.compressing.guards import Guards, is_signal
from ort_convert.passes.compressing.names import Names, made_from
from ort_convert.passes.compressing.recipe import Choice, Form, WeightRecipe
from ort_convert.passes.compressing.rounding import (
    LONGEST_ROW,
    Rounded,
    to_bytes,
    to_halves,
    to_nibbles,
)
from ort_convert.passes.compressing.ties import tied_again
from ort_convert.passes.compressing.uses import (
    LEAST_MULTIPLIED,
    Role,
    WeightUse,
    has_cache,
    uses_by_weight,
)
from ort_convert.passes.optimizing.context import CPU, Policy
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.results import StoredWeight
from ort_convert.running.measures import LEAST_MASK
from ort_convert.target.operators.releases import releases_from

# The mean error that a form may leave, over the mean weight: some four times the usual.
MOST_LOST = {"int4": 0.25, "int8": 0.05, "float16": 0.002}
MOST_LOST_BY_INPUT = {"int4": 0.25, "int8": 0.03, "float16": 0.002}
BLOCK, FAST_BLOCK = 32, 64
MOST_STRIPS = 32
LARGE_FILTERS = 1 << 14  # Fewer weights have little to gain from eight bits, and much to lose.
LARGE_TABLE = 1 << 20  # A smaller table has little to gain from four bits.
TABLE_SHARE = 2 / 3  # A table's error reaches every layer, so four bits must save much.
SHORTEST_ROW = 16  # Shorter rows spend much on their scales.


class WeightRequest(NamedTuple):
    form: str
    keep_float: Sequence[str]
    names: Names
    # Samples may show that a weight needs a wider type, and may give it better codes.
    wider: Mapping[Payload, str] = {}
    fitted: Mapping[Payload, Choice] = {}
    stored: Sequence[StoredWeight] = ()  # The weights of layers that are in integers already.

    @property
    def exempt(self) -> set[str]:
        return set[str]().union(*map(self.names.matching, self.keep_float))


def choose(root: Editor, policy: Policy, request: WeightRequest) -> WeightRecipe:
    groups = [g for g in tied_again(uses_by_weight(root)) if g[0].role is not Role.SCALES]
    # A product's other inputs come first, since its matrix replaces the node itself.
    groups.sort(key=lambda uses: any(use.role is Role.PRODUCT for use in uses))
    total = sum(uses[0].tensor.element_count for uses in groups)
    chooser, choices = _Chooser(root, policy, request, total), []
    for done, uses in enumerate(groups):
        report_progress("shrinking", done / len(groups))
        choices.append(chooser.choose(uses))
    return WeightRecipe(choices, chooser.policy.releases)


class _Chooser:
    def __init__(self, root: Editor, policy: Policy, request: WeightRequest, total: int) -> None:
        self.policy, self.request, self.total = policy, request, total
        self.guards, self.bounded = Guards(root), BoundedValues()
        self.is_decoder = has_cache(root)
        self.exempt = request.exempt
        self.replaced: set[Node] = set()

    def choose(self, uses: list[WeightUse]) -> Choice:
        smallest, reason = self._limit(uses)
        reasons = {self.request.form: reason} if reason else {}
        is_half = uses[0].tensor.element == FLOAT16 and not any(use.is_turned for use in uses)
        products = [use for use in uses if use.role is Role.PRODUCT]
        is_bounded = not self.policy.target.is_gpu and all(
            self.bounded.has(use.graph, use.node.inputs[0]) for use in products
        )
        choice = Choice(uses)
        for form in self._forms(smallest):
            if is_half and form.type_name == "float16":
                reasons.pop(form.type_name, None)
                break
            is_integer = form in (Form.NIBBLES, Form.MULTIPLIED_BYTES) and bool(products)
            tried = Choice(uses, form, rounds_input=is_bounded and is_integer)
            if not (obstacle := self._misfit(tried)):
                tried = self._fitted(tried) or tried._replace(rounded=self._rounded(tried))
                obstacle = (not tried.is_fitted and self._too_lossy(tried)) or self._lack(tried)
            if not obstacle:
                choice = tried
                reasons.pop(form.type_name, None)
                self.replaced.update(use.node for use in uses if _replaces(form, use))
                break
            reasons[form.type_name] = obstacle
        return choice._replace(reason=[*reasons.values()][-1] if reasons else "")

    def _limit(self, uses: list[WeightUse]) -> tuple[str, str]:
        """The smallest type that the weight may take, and why it is no smaller."""
        names, tensor = self.request.names, uses[0].tensor
        if names.is_among(tensor.payload, self.exempt):
            return "", "--keep-float names it"
        if any(use.node in self.replaced for use in uses):
            return "", "its reader has taken another weight in"
        if limit := self.guards.limit(uses):
            return limit
        for source in made_from(tensor.payload, self.request.wider):
            return self.request.wider[source], "a smaller type would exceed --max-error"
        if self.request.form != "float16" and names.was_filter(tensor.payload):
            if tensor.element_count < LARGE_FILTERS:
                return "float16", "so small a convolution has little to gain"
            return "int8", "a convolution loses too much in four bits" * (
                self.request.form != "int8"
            )
        return self.request.form, ""

    def _forms(self, smallest: str) -> Iterator[Form]:
        types = ("int4", "int8", "float16")
        for form in Form if smallest else ():
            needs_cpu = form in (Form.MULTIPLIED_BYTES, Form.STRIPS)
            is_allowed = self.policy.level == CPU or not needs_cpu
            if is_allowed and types.index(form.type_name) >= types.index(smallest):
                yield form

    def _misfit(self, choice: Choice) -> str:
        """Why a weight with these readers cannot take the form."""
        form, uses = choice.form, choice.uses
        first, roles = uses[0], {use.role for use in uses}
        count = first.tensor.element_count
        is_read_in_place = form in (Form.NIBBLES, Form.MULTIPLIED_BYTES) or roles == {Role.TABLE}
        # No kernel of both devices reads float16, so a user who asks for it gets that copy.
        is_asked = form is Form.HALVES and self.request.form == "float16" and Role.PRODUCT in roles
        if self.policy.target.is_gpu and not (is_read_in_place or is_asked):
            return "a GPU would have to expand such weights in each run"
        if form is Form.HALVES:
            return ""
        if form is Form.STRIPS:
            return "" if _gains_from_strips(uses) else "it is no matrix that gains from strips"
        if form is Form.NIBBLES:
            if not roles <= {Role.PRODUCT, Role.TABLE}:
                return "only products and tables take four bits"
            if len(roles) > 1:
                return "a table that also scores the result loses too much in four bits"
            if first.role is Role.TABLE and count < max(LARGE_TABLE, TABLE_SHARE * self.total):
                return "a table gets four bits only where it is most of the model"
        elif form is Form.MULTIPLIED_BYTES:
            if roles - {Role.TABLE} != {Role.PRODUCT}:
                return "no integer product reads it"
            if count < LEAST_MULTIPLIED:
                return "so small a matrix gains nothing from an integer product"
        elif Role.OTHER in roles:
            return "it is no layer's matrix"
        if len({use.layout for use in uses}) > 1:
            return "its readers see it in different shapes"
        is_modest = SHORTEST_ROW <= first.row_length <= LONGEST_ROW
        return "" if is_modest else "its rows are too short or too long"

    def _fitted(self, choice: Choice) -> Choice | None:
        (use, *others), found = choice.uses, self.request.fitted.get(choice.uses[0].tensor.payload)
        fits = found and (found.form, found.uses[0].layout) == (choice.form, use.layout)
        return found._replace(uses=[use]) if found and fits and not others else None

    def _rounded(self, choice: Choice) -> Rounded:
        form, uses, first = choice.form, choice.uses, choice.uses[0]
        assert form
        if form.type_name == "float16":
            is_judged = self._reads_raw_input(uses) and first.row_length <= LONGEST_ROW
            return to_halves(first.in_float, first.by_rows if is_judged else None)
        rows = first.by_rows
        if form is Form.MULTIPLIED_BYTES:
            may_saturate = choice.rounds_input and self.policy.target.platform.may_saturate
            return to_bytes(rows, limits_pairs=may_saturate)
        if form is Form.EXPANDED_BYTES:
            return to_bytes(rows, balances=first.role is Role.FILTER and not first.is_by_column)
        # With small blocks, x86 multiplies many rows a third slower than in float. A decoder has
        # few rows, and outliers among its inputs, which the kernel rounds by the same blocks.
        is_fast = not (first.role is Role.TABLE or self.is_decoder) and rows.dims[1] >= FAST_BLOCK
        return to_nibbles(rows, FAST_BLOCK if is_fast else BLOCK)

    def _reads_raw_input(self, uses: list[WeightUse]) -> bool:
        """Whether it is a layer on the model's own inputs, whose sizes may differ without bound."""
        layers = (use for use in uses if use.outputs and use.role is not Role.TABLE)
        return any(is_signal(use.graph, use.node.inputs[not use.position]) for use in layers)

    def _too_lossy(self, choice: Choice) -> str:
        assert choice.form and choice.rounded
        loss, form, uses = choice.rounded.loss, choice.form.type_name, choice.uses
        if not np.isfinite(loss.absolute):
            return f"it holds NaN or infinity, or would overflow in {form}"
        if loss.absolute > MOST_LOST[form]:
            return f"{form} would change its weights by {loss.absolute:.1%} on average"
        is_factor = any(use.node.operation.label == "Mul" for use in uses)
        if loss.by_input > MOST_LOST_BY_INPUT[form] and (is_factor or self._reads_raw_input(uses)):
            return f"{form} would lose its small weights, whose inputs may be large"
        is_table = any(use.role is Role.TABLE for use in uses)
        if form != "float16" and is_table and loss.largest >= LEAST_MASK:
            return f"it holds masks, beside which {form} would lose the rest of a row"
        return ""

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


def _gains_from_strips(uses: list[WeightUse]) -> bool:
    matrix = uses[0].tensor
    if not all(u.role is Role.PRODUCT and u.layout == (*matrix.dims, 1) for u in uses):
        return False
    depth, columns = matrix.dims
    is_middling = 2 * STRIP <= matrix.element_count <= MOST_STRIPS * STRIP
    strips = -(-columns // strip_width(depth))
    return is_middling and 1 < strips <= 2 * MOST_STRIPS and 4 * columns <= MOST_STRIPS * STRIP
