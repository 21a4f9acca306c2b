"""Our own optimiser: rules that keep a model's function, applied stage by stage."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ort_convert.errors import raise_error
from ort_convert.graph.model import Node
from ort_convert.graph.walk import sorted_nodes
from ort_convert.operators.releases import NO_RELEASES, Releases
from ort_convert.optimizing import rules as _families  # noqa: F401  # Importing them lists them.
from ort_convert.optimizing.fallback import copied, misfit
from ort_convert.optimizing.rounding import Rounding
from ort_convert.optimizing.rule import (
    ANY_OPERATOR,
    CPU,
    RULES,
    Rehearsal,
    Rewriter,
    Rule,
    Run,
    Settings,
    Stage,
)
from ort_convert.optimizing.sharing import share_names, share_payloads, widened_size
from ort_convert.rewriting.draft import Draft
from ort_convert.rewriting.editor import Editor
from ort_convert.rewriting.links import FEW_INPUTS
from ort_convert.streams.payloads import SIZE_LIMIT

__all__ = ["RULES", "Settings", "optimize"]

ORDER = (*Stage, Stage.SHARE)
MOST_INFERENCES = 3
NODES_PER_REPORT = 1000
MOST_WIDENED = SIZE_LIMIT - (1 << 25)  # The tables need room too.
# The kernels of other operators, such as BeamSearch, go by the names and shapes in their graphs.
CONTROL_FLOW = ("If", "Loop", "Scan")


class Outcome(NamedTuple):
    counts: dict[str, int]  # How often each rule has fired.
    gains_from: Releases  # The releases with which, if one were named, more rules would.


def optimize(draft: Draft, settings: Settings, rounded_products: set[Node]) -> Outcome:
    """Rewrite the draft in place."""
    optimizer = _Optimizer(draft, settings)
    optimizer.run.rounded_products = rounded_products
    graph = draft.model.graph
    original = copied(graph, {}) if any(node.operation.subgraphs for node in graph.nodes) else None
    with np.errstate(all="ignore"):  # Rules check their results.
        root = optimizer.run_stages()
    if original and (node := next(filter(None, map(misfit, _editable(root)[1:])), None)):
        draft.model.graph = original
        draft.warnings.append(
            f"the model is not optimised: a {node.operation.op_type} in a subgraph cannot run, and "
            "the runtime would refuse a file that shows this. Export the model without that branch."
        )
        return Outcome({}, NO_RELEASES)
    return Outcome(dict(sorted(optimizer.counts.items())), optimizer.gains_from)


class _Optimizer:
    def __init__(self, draft: Draft, settings: Settings) -> None:
        self.draft = draft
        self.run = Run(settings)
        self.counts: Counter[str] = Counter()
        self.gains_from = NO_RELEASES
        skipped = [RULES[name] for name in sorted(settings.skip_rules)]
        draft.warnings += [
            f"The rule {rule.name} is not skipped: the file would not load without it."
            for rule in skipped
            if rule.is_required
        ]
        self.rules = [
            rule
            for rule in RULES.values()
            if (rule.is_required or rule not in skipped) and settings.level in (rule.level, CPU)
        ]
        self.simplifying = _by_label(r for r in self.rules if r.stage is Stage.SIMPLIFY)
        self.stages_done = 0
        self.progress = 0.0

    def run_stages(self) -> Editor:
        self.run.tied = share_payloads(self.draft.model.graph)
        if self.run.widens_weights and widened_size(self.draft.model.graph) > MOST_WIDENED:
            self.run.widens_weights = False
            self.draft.warnings.append(
                "As float32 the weights would not fit in 2 GiB, so they stay float16, and each run "
                "casts them."
            )
        root = Editor(self.draft)
        for stage in ORDER:
            if stage is Stage.SHARE:
                self._finish(root)
                root = Editor(self.draft)
            self._run_stage(root, stage)
            for _ in range(MOST_INFERENCES):
                if self.run.shapes_are_stale:
                    root = self._inferred_again(root)
                    self._run_stage(root, Stage.SIMPLIFY)
            self.stages_done += 1
        for graph in _editable(root):
            share_names(graph)
        self._finish(root)
        return root

    def _inferred_again(self, root: Editor) -> Editor:
        self.run.shapes_are_stale = False
        self._finish(root)
        self.draft.shapes.refresh(self.draft.model.graph)
        return Editor(self.draft)

    def _finish(self, root: Editor) -> None:
        for graph in reversed(_editable(root)):
            graph.drop_unused_constants()
        root.finish()
        for graph in root.walk():
            graph.graph.nodes = sorted_nodes(graph.graph, graph.captures(), "", raise_error)

    def _run_stage(self, root: Editor, stage: Stage) -> None:
        own = _by_label(rule for rule in self.rules if rule.stage is stage)
        always = _by_label(rule for rule in self.rules if rule.stage in (stage, Stage.SIMPLIFY))
        self.run.seen.clear()
        self.run.rounding = Rounding(root)
        self._visit(root, stage, own, always)

    def _visit(
        self, graph: Editor, stage: Stage, own: dict[str, list[Rule]], always: dict[str, list[Rule]]
    ) -> None:
        """Try the stage's rules on every node, and those that simplify too where one fired."""
        nodes = graph.nodes()
        wide: dict[Node, None] = {}
        for position, node in enumerate(nodes):
            if not graph.outer and position % NODES_PER_REPORT == 0:
                self._report(position / len(nodes))
            self._apply(graph, node, own)
            if node in graph and node.operation.label in CONTROL_FLOW:
                for inner in graph.subgraphs(node):
                    self._visit(inner, stage, own, always)
            if stage is not Stage.SHARE:
                self._settle(graph, always, wide)
        table = self.simplifying if stage is Stage.SHARE else always
        self._settle(graph, table, wide)
        while wide:
            self._apply(graph, wide.popitem()[0], table)
            self._settle(graph, table, wide)

    def _settle(self, graph: Editor, table: dict[str, list[Rule]], wide: dict[Node, None]) -> None:
        """A node with many inputs waits, since trying it after each would take quadratic time."""
        while graph.touched:
            pending, graph.touched = dict.fromkeys(graph.touched), []
            for node in pending:
                if len(node.inputs) + len(node.outputs) > FEW_INPUTS:
                    wide[node] = None
                else:
                    self._apply(graph, node, table)

    def _apply(self, graph: Editor, node: Node, table: dict[str, list[Rule]]) -> None:
        rules = table.get(node.operation.label) or table[ANY_OPERATOR]
        if not rules or node not in graph:
            return
        g = Rewriter(graph, node, self.run)  # What a rule drafts in vain, the next leaves out.
        for rule in rules:
            has_fired = rule.apply(g, node)
            if g.later_releases:
                self._note_gain(rule, g, has_fired)
            if has_fired:
                self.counts[rule.name] += 1
                return

    def _note_gain(self, rule: Rule, g: Rewriter, has_fired: bool) -> None:
        """A rule was refused a kernel. If it gave up, see whether that was its only obstacle."""
        first = g.later_releases.first
        if self.gains_from & first:
            return
        rehearsal = Rehearsal(g.graph, g.node, self.run)
        rehearsal.releases = g.later_releases
        if has_fired or rule.apply(rehearsal, g.node):
            self.gains_from |= first

    def _report(self, share_of_stage: float) -> None:
        if on_progress := self.run.settings.on_progress:
            # Simplifying may start over within a stage.
            self.progress = max(self.progress, (self.stages_done + share_of_stage) / len(ORDER))
            on_progress(self.progress)


def _by_label(listed: Iterable[Rule]) -> dict[str, list[Rule]]:
    table: dict[str, list[Rule]] = defaultdict(list)
    for rule in listed:
        for label in rule.labels:
            table[label].append(rule)
    general = table.pop(ANY_OPERATOR, [])
    return {label: general + own for label, own in table.items()} | {ANY_OPERATOR: general}


def _editable(graph: Editor) -> list[Editor]:
    owners = (node for node in graph.nodes() if node.operation.label in CONTROL_FLOW)
    inner = (_editable(editor) for node in owners for editor in graph.subgraphs(node))
    return [graph, *(editor for editors in inner for editor in editors)]
