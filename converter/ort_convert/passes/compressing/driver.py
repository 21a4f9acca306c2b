"""Give each weight the smallest form that is asked for, works in the target, and loses little."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Node
from ort_convert.graph.walk import node_place
from ort_convert.passes.compressing import advice, forms
from ort_convert.passes.compressing.names import Names
from ort_convert.passes.compressing.rounding import Loss
from ort_convert.passes.compressing.ties import tied_again
from ort_convert.passes.compressing.uses import Role, Use, uses_by_weight
from ort_convert.passes.optimizing.rounding import Rounding
from ort_convert.passes.optimizing.rule import CPU, RULES, Heed, Rewriter, Run, Settings
from ort_convert.passes.optimizing.sharing import share_names
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.jumps import jumping_values, upstream
from ort_convert.passes.rewriting.noise import Value, home, is_trained
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.results import StoredWeight
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.traits import Trait, has

# The mean error that a form may leave, over the mean weight: some four times the usual.
MOST_LOST = {"int4": 0.25, "int8": 0.05, "float16": 0.002}
LEAST_MASK = 9e3  # As -10000 with a bias added. No trained table comes near it.
WAVES = ("Sin", "Cos", "Tan")
RANGING = ("Abs", "ReduceMax", "Add", "Div")
JUMPS = "the result reaches an operator that jumps, such as Floor, ArgMax or a comparison"


class Choice(NamedTuple):
    form: str
    keep_float: tuple[str, ...] = ()
    on_progress: Callable[[float], None] | None = None


class Compressed(NamedTuple):
    weights: list[StoredWeight]
    notes: list[str]


def compress(draft: Draft, settings: Settings, choice: Choice, names: Names) -> Compressed:
    with np.errstate(all="ignore"):  # The loss shows what overflows.
        return _Compressor(draft, settings, choice, names).compress()


class _Compressor:
    def __init__(self, draft: Draft, settings: Settings, choice: Choice, names: Names) -> None:
        self.draft, self.choice, self.names = draft, choice, names
        self.root = Editor(draft)
        self.run = Run(settings._replace(heeds_build=Heed.ALWAYS))
        self.run.providers, self.run.is_last = [], True
        self.run.rounding = Rounding(self.root)
        self.sensitive = upstream(jumping_values(self.root))
        self.angles = _angles(self.root)
        self.is_decoder = advice.has_cache(self.root)
        self.exempt: set[str] = set()
        for pattern in choice.keep_float:
            if not (found := names.matching(pattern)):
                draft.warnings.append(f"--keep-float {quote(pattern)} matches no weight or layer.")
            self.exempt |= found

    def compress(self) -> Compressed:
        groups = [g for g in tied_again(uses_by_weight(self.root)) if g[0].role is not Role.SCALES]
        notes = list(advice.on_speed(self.root, groups, self.choice.form, self.run.settings))
        self.draft.warnings += advice.on_passed_over(self.root, bool(groups))
        # Decided before any rewrite, which takes the readers out of the graph.
        limits = list(map(self._limit, groups))
        weights, before = [], self.run.settings.releases
        # A product's other inputs come first, since its matrix replaces the node itself.
        order = sorted(
            range(len(groups)), key=lambda n: any(use.role is Role.PRODUCT for use in groups[n])
        )
        for done, number in enumerate(order):
            if self.choice.on_progress:
                self.choice.on_progress(done / len(groups))
            weights.append(self._store(groups[number], *limits[number]))
        self._finish()
        if (after := self.run.settings.releases) != before:
            self.draft.warnings.append(
                f"Four-bit weights need ONNX Runtime {after.oldest} or later, where the model "
                f"alone runs from {before.oldest}. Name your app's release with --runtime-version."
            )
        self.draft.warnings += advice.on_size(weights, self.choice.form)
        return Compressed(weights, notes)

    def _limit(self, uses: list[Use]) -> tuple[str, str]:
        """The smallest form that the weight may take, and why it is no smaller."""
        known, form = self.names.of(uses[0].tensor.payload), self.choice.form
        if not self.exempt.isdisjoint((*known.weights, *known.layers)):
            return "", "--keep-float names it"
        if any(use.role in (Role.EXACT, Role.SCALES) for use in uses):
            return "", "it is an output, or its reader may need it exact"
        if any(home(use.graph, x) in self.sensitive for use in uses for x in use.node.outputs):
            is_layer = is_trained(uses[0].tensor) and all(u.role is not Role.OTHER for u in uses)
            return "float16" if is_layer else "", JUMPS
        if any(
            use.role in (Role.OTHER, Role.TABLE)
            and home(use.graph, use.node.outputs[0]) in self.angles
            for use in uses
        ):
            return "", "it makes angles, whose error a sine does not scale down"
        return form, ""

    def _plans(self, form: str) -> Iterator[tuple[str, Callable[[list[Use]], forms.Plan]]]:
        settings = self.run.settings
        if form == "int4":
            yield "int4", partial(forms.as_nibbles, is_decoder=self.is_decoder)
        if form in ("int4", "int8"):
            if settings.level == CPU:
                may_saturate = not settings.target.is_arm
                yield "int8", partial(forms.as_multiplied_bytes, may_saturate=may_saturate)
            yield "int8", forms.as_expanded_bytes
        if form and settings.level == CPU:
            yield "float16", forms.as_strips_of_halves
        if form:
            yield "float16", forms.as_halves

    def _store(self, uses: list[Use], smallest: str, reason: str) -> StoredWeight:
        tensor = uses[0].tensor
        form = "float16" if tensor.element == FLOAT16 else "float32"
        size, loss = tensor.expected_length, Loss(0, 0)
        reasons = {self.choice.form: reason} if reason else {}
        for tried, make in self._plans(smallest):
            if tried == form and not any(use.is_turned for use in uses):
                break
            try:
                plan = make(uses)
                _check_loss(plan.rounded.loss, tried, uses)
                self._apply(plan, uses, tried)
            except NotExpressibleError as error:
                reasons[tried] = str(error)
            else:
                form, size, loss = tried, plan.rounded.size, plan.rounded.loss
                break
        known = self.names.of(tensor.payload)
        reasons.pop(form, None)
        return StoredWeight(
            name=(*known.weights, tensor.name)[0],
            layers=tuple(known.layers),
            form=form,
            stored_bytes=size,
            relative_error=loss.rms,
            reason=[*reasons.values()][-1] if reasons else "",
        )

    def _apply(self, plan: forms.Plan, uses: list[Use], form: str) -> None:
        """To all readers or to none, so that no weight is stored twice."""
        if any(use.node not in use.graph for use in uses):
            raise NoMatchError("its reader has taken another weight in")
        drafts = [self._draft(plan, use, form) for use in uses]
        for use, (g, written) in zip(uses, drafts, strict=True):
            if written.is_result:
                g.replace(written.value)
            else:
                g.feed(use.position, written.value)

    def _draft(self, plan: forms.Plan, use: Use, form: str) -> tuple[Rewriter, forms.Written]:
        g = Rewriter(use.graph, use.node, self.run)
        g.is_exact = True  # That it is not, the user has asked for.
        try:
            return g, plan.write(g, use)
        except NotExpressibleError as error:
            if form != "int4" or error.cause is not Cause.RELEASE:
                raise
            self._require(g.later_releases, use.node, error)
        return self._draft(plan, use, form)

    def _require(self, releases: Releases, node: Node, error: NotExpressibleError) -> None:
        settings = self.run.settings
        if settings.target.is_named:
            raise UnsupportedModelError(
                f"{error}, which four-bit weights need. Target release {releases.oldest} or later, "
                "or use --weights int8.",
                node_place("", node),
            )
        self.run.settings = settings._replace(releases=settings.releases & releases)

    def _finish(self) -> None:
        graphs = list(self.root.walk())
        for graph in graphs:
            share_names(graph)
            for node in graph.nodes():  # Products of one input take the same ranges of its rows.
                if node.operation.label in RANGING and node in graph:
                    RULES["share_equal_nodes"].apply(Rewriter(graph, node, self.run), node)
        for graph in reversed(graphs):
            graph.drop_dead(n.outputs[0] for n in graph.nodes() if n.operation.label == "Cast")
            graph.drop_unused_constants()
        self.root.finish()
        for graph in graphs:
            graph.graph.nodes = _constant_work_first(graph)


def _angles(root: Editor) -> set[Value]:
    """What reaches a sine with no layer between."""
    nodes = [(graph, node) for graph in root.walk() for node in graph.nodes()]
    waves = [(graph, node.inputs[0]) for graph, node in nodes if node.operation.label in WAVES]
    layers = {
        (g, x) for g, node in nodes if has(node.operation.label, Trait.WEIGHS) for x in node.outputs
    }
    return upstream(waves, layers)


def _check_loss(loss: Loss, form: str, uses: list[Use]) -> None:
    if not np.isfinite(loss.absolute):
        raise NoMatchError(f"it holds NaN or infinity, or would overflow in {form}")
    if loss.absolute > MOST_LOST[form]:
        raise NoMatchError(f"{form} would change its weights by {loss.absolute:.1%} on average")
    if form != "float16" and loss.largest >= LEAST_MASK and any(u.role is Role.TABLE for u in uses):
        raise NoMatchError(f"it holds masks, beside which {form} would lose the rest of a row")


def _constant_work_first(graph: Editor) -> list[Node]:
    """The runtime runs a node's last-listed inputs first, so these then come just before their
    readers, and only one weight is expanded at a time."""
    early: dict[Node, None] = {}
    for node in graph.graph.nodes:
        read = (graph.constant(x) or graph.producer(x) in early for x in node.inputs if x)
        if node.inputs and not node.operation.subgraphs and all(read):
            early[node] = None
    return [*early, *(node for node in graph.graph.nodes if node not in early)]
