"""Try the rules on the nodes, stage by stage, until none fires."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.errors import raise_error
from ort_convert.graph.model import Node
from ort_convert.graph.streams.payloads import SIZE_LIMIT
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.walk import all_nodes, sorted_nodes
from ort_convert.passes.optimizing import unoptimized
from ort_convert.passes.optimizing.context import Context, Policy, origin
from ort_convert.passes.optimizing.failing_branches import CONTROL_FLOW, editable
from ort_convert.passes.optimizing.rounding_guard import RoundingGuard
from ort_convert.passes.optimizing.rule import (
    ANY_OPERATOR,
    RULES,
    Rehearsal,
    Rewriter,
    Rule,
    Setback,
    Stage,
)
from ort_convert.passes.optimizing.sharing import share_names, share_payloads, widened_size
from ort_convert.passes.optimizing.unoptimized import LeftNode
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.links import FEW_INPUTS
from ort_convert.target.operators.releases import NO_RELEASES, Releases

# Rules that simplify also run in each later stage, wherever another rule has fired.
STAGES = (
    Stage.SIMPLIFY,  # First, since every pattern is written for constants that are folded.
    Stage.SHARE,  # A value that the exporter computed twice would hide who reads it.
    Stage.RECOGNIZE,  # Before folding takes the scales of a Gelu or a norm into the weights.
    Stage.QUANTIZE,  # While each operator still lies alone between its DQ and Q nodes.
    Stage.FOLD,  # Before FUSE, since nothing folds into a layer past its fused activation.
    Stage.FUSE,  # What is left beside a layer goes into its kernel.
    Stage.LAY_OUT,  # The layout depends on the kernels, which are chosen by now.
    Stage.ADAPT,  # What a provider or a build still refuses is spelled another way.
    Stage.SHARE,  # Rules have made equal nodes, such as Transposes.
)
FIRINGS_PER_NODE, SPARE_FIRINGS = 40, 1000  # Real models need under 3 firings a node.
MOST_INFERENCES = 3
NODES_PER_REPORT = 1000
MOST_WIDENED = SIZE_LIMIT - (1 << 25)  # The tables need room too.
RuleTable = dict[str, list[Rule]]  # The rules to try on each operator.


class Outcome(NamedTuple):
    counts: Mapping[str, int] = {}  # How often each rule has fired.
    gains_from: Releases = NO_RELEASES  # Releases that would enable more rules.
    left: Sequence[LeftNode] = ()
    touched: Mapping[int, Collection[str]] = {}  # Per main-graph node, the rules that fired.


class Driver:
    """Optimises a draft once, apart from the main graph's nodes that make `frozen` values."""

    def __init__(self, draft: Draft, policy: Policy, rounded: set[str], frozen: set[str]) -> None:
        graph = draft.model.graph
        self.draft, self.frozen = draft, frozen
        tied, weight_bytes = share_payloads(graph), widened_size(graph)
        if policy.widens_weights and weight_bytes > MOST_WIDENED and not policy.will_shrink:
            policy = policy._replace(widens_weights=False)
            draft.warnings.append(
                "As float32 the weights would not fit in 2 GiB, so they stay float16, and each run "
                "casts them."
            )
        self.root = Editor(draft)
        self.context = Context.fresh(policy, self.root)
        self.context.budget.weight_bytes = weight_bytes
        nodes = all_nodes(graph)
        tags = self.context.tags
        tags.tied, tags.exported = tied, set(map(origin, nodes))
        tags.may_round_input = {n for n in graph.nodes if not rounded.isdisjoint(n.outputs)}
        self.firings_left = SPARE_FIRINGS + FIRINGS_PER_NODE * len(nodes)
        self.reasons: dict[tuple[str, Node], Setback] = {}
        self.counts: Counter[str] = Counter()
        self.touched: dict[int, set[str]] = {}
        self.gains_from = NO_RELEASES
        skipped = [RULES[name] for name in sorted(policy.skip_rules)]
        draft.warnings += [
            f"The rule {rule.name} is not skipped: the file would not load without it."
            for rule in skipped
            if rule.is_required
        ]
        self.rules = [
            rule
            for rule in RULES.values()
            if (rule.is_required or rule not in skipped) and rule.serves(policy)
        ]
        self.simplifying = _by_label(r for r in self.rules if r.stage is Stage.SIMPLIFY)
        self.stages_done = 0
        self.progress = 0.0

    def optimize(self) -> Outcome:
        with np.errstate(all="ignore"):  # Rules check their results.
            self._run_stages()
        if self.firings_left <= 0:
            busiest = " and ".join(name for name, _ in self.counts.most_common(2))
            self.draft.warnings.append(
                f"The optimiser stopped early, since rules kept undoing each other: {busiest}. The "
                "file is right, but may be slower. Try --skip-rule with one of them."
            )
        kept = set(all_nodes(self.draft.model.graph))
        left: dict[tuple[Node, Setback], LeftNode] = {}  # Two rules may meet the same obstacle.
        for (name, node), reason in self.reasons.items():
            if node in kept:
                left.setdefault((node, reason), LeftNode(name, node, *reason))
        self.draft.warnings += unoptimized.on_unfolded(self._unfolded())
        self.draft.warnings += unoptimized.on_overridable(self.root)
        self.draft.warnings += unoptimized.on_integer_layers(left.values())
        counts = dict(sorted(self.counts.items()))
        return Outcome(counts, self.gains_from, list(left.values()), self.touched)

    def _unfolded(self) -> Iterator[tuple[Node, Setback | None]]:
        """Nodes of the source that read only constants. Rules write such nodes only on purpose."""
        if "fold_constants" in self.context.policy.skip_rules:
            return
        exported = self.context.tags.exported
        for graph in editable(self.root):
            for node in graph.nodes():
                is_constant = all(graph.constant(name) for name in node.inputs if name)
                if is_constant and origin(node) in exported and self._is_free(graph, node):
                    yield node, self.reasons.get(("fold_constants", node))

    def _run_stages(self) -> None:
        for stage in STAGES:
            if stage is Stage.SHARE:
                self._finish()
                self.root = Editor(self.draft)
            self._run_stage(stage)
            for _ in range(MOST_INFERENCES):
                if self.draft.shapes_are_stale:
                    self._infer_again()
                    self._run_stage(Stage.SIMPLIFY)
            self.stages_done += 1
        for graph in editable(self.root):
            share_names(graph)
        self._finish()

    def _infer_again(self) -> None:
        self.draft.shapes_are_stale = False
        self._finish()
        self.draft.shapes.refresh(self.draft.model.graph)
        self.root = Editor(self.draft)

    def _finish(self) -> None:
        for graph in reversed(editable(self.root)):
            graph.drop_unused_constants()
        self.root.finish()
        for graph in self.root.walk():
            graph.graph.nodes = sorted_nodes(graph.graph, graph.captures(), "", raise_error)

    def _run_stage(self, stage: Stage) -> None:
        own = _by_label(rule for rule in self.rules if rule.stage is stage)
        always = _by_label(rule for rule in self.rules if rule.stage in (stage, Stage.SIMPLIFY))
        policy = self.context.policy
        if stage is Stage.ADAPT:  # From here on, no rule may write back what the build lacks.
            policy = policy._replace(heeds_build=True)
        guard = RoundingGuard(self.root)
        self.context = self.context._replace(policy=policy, rounding=guard, first_of={})
        self._visit(self.root, stage, own, always)

    def _visit(self, graph: Editor, stage: Stage, own: RuleTable, always: RuleTable) -> None:
        """Try the stage's rules on every node, and those that simplify too where one fired."""
        nodes = graph.nodes()
        wide: dict[Node, None] = {}
        for position, node in enumerate(nodes):
            if not graph.outer and position % NODES_PER_REPORT == 0:
                self._report(position / len(nodes))
            self._apply(graph, node, own)
            has_body = node in graph and node.operation.label in CONTROL_FLOW
            if has_body and self._is_free(graph, node):
                for inner in graph.subgraphs(node):
                    self._visit(inner, stage, own, always)
            if graph.touched and stage is not Stage.SHARE:
                self._settle(graph, always, wide)
        table = self.simplifying if stage is Stage.SHARE else always
        self._settle(graph, table, wide)
        while wide:
            self._apply(graph, wide.popitem()[0], table)
            self._settle(graph, table, wide)

    def _settle(self, graph: Editor, table: RuleTable, wide: dict[Node, None]) -> None:
        """Retry the touched nodes. Those with many inputs wait in `wide`, or time is quadratic."""
        while graph.touched:
            pending, graph.touched = dict.fromkeys(graph.touched), []
            for node in pending:
                if len(node.inputs) + len(node.outputs) > FEW_INPUTS:
                    wide[node] = None
                else:
                    self._apply(graph, node, table)

    def _apply(self, graph: Editor, node: Node, table: RuleTable) -> None:
        rules = table.get(node.operation.label) or table[ANY_OPERATOR]
        if not rules or node not in graph:
            return
        if self.firings_left <= 0 or (self.frozen and not self._is_free(graph, node)):
            rules = [rule for rule in rules if rule.is_required]
        g = None
        for rule in rules:
            if rule.when and not rule.when(graph, node):
                continue
            g = g or Rewriter(graph, node, self.context)  # Nodes from a failed rule are discarded.
            has_fired = rule.apply(g, node)
            if g.reason and not has_fired:
                self.reasons[rule.name, node] = g.reason
            elif self.reasons:  # An earlier reason no longer holds.
                self.reasons.pop((rule.name, node), None)
            if g.later_releases:
                self._note_gain(rule, g, has_fired)
            if has_fired:
                self.counts[rule.name] += 1
                self.firings_left -= 1
                self._note_touch(rule, graph, node)
                return

    def _note_touch(self, rule: Rule, graph: Editor, node: Node) -> None:
        indices, graph.removed = {node.index, *graph.removed}, []
        while graph.outer and graph.owner:
            indices, graph = {graph.owner.index}, graph.outer
        for index in indices:
            self.touched.setdefault(index, set()).add(rule.name)

    def _is_free(self, graph: Editor, node: Node) -> bool:
        return bool(graph.outer) or self.frozen.isdisjoint(node.outputs)

    def _note_gain(self, rule: Rule, g: Rewriter, has_fired: bool) -> None:
        """Note the later release that has the kernel a rule lacked, if the rule would then fire."""
        first = g.later_releases.first
        if self.gains_from & first:
            return
        rehearsal = Rehearsal(g.graph, g.node, self.context)
        rehearsal.releases = g.later_releases
        if has_fired or rule.apply(rehearsal, g.node):
            self.gains_from |= first

    def _report(self, share_of_stage: float) -> None:
        # Simplifying may start over within a stage, but the bar must not go back.
        self.progress = max(self.progress, (self.stages_done + share_of_stage) / len(STAGES))
        report_progress("optimising", self.progress)


def _by_label(listed: Iterable[Rule]) -> RuleTable:
    table: RuleTable = defaultdict(list)
    for rule in listed:
        for label in rule.labels:
            table[label].append(rule)
    general = table.pop(ANY_OPERATOR, [])
    return {label: general + own for label, own in table.items()} | {ANY_OPERATOR: general}
