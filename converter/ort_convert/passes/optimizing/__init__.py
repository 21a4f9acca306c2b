"""Our optimiser: rules that keep a model's function, applied stage by stage."""

from ort_convert.passes.optimizing import rules as _families  # noqa: F401  # Importing them lists them.
from ort_convert.passes.optimizing.driver import Driver, Outcome
from ort_convert.passes.optimizing.fallback import copied, failing_nodes, hiding_places
from ort_convert.passes.optimizing.rule import RULES, Settings
from ort_convert.passes.rewriting.draft import Draft

__all__ = ["RULES", "Outcome", "Settings", "optimize"]


def optimize(draft: Draft, settings: Settings, rounded: set[str]) -> Outcome:
    """Rewrite the draft in place. If that shows a branch to fail, start again and leave more.

    `rounded` has the results of the products whose input may be rounded to bytes.
    """
    graph, warnings = draft.model.graph, list(draft.warnings)
    original = copied(graph, {}) if any(node.operation.subgraphs for node in graph.nodes) else None
    driver = Driver(draft, settings, rounded, frozen=set())
    outcome = driver.optimize()
    if not original or not (failing := failing_nodes(driver.root)):
        return outcome
    op_type = next(iter(failing.values())).operation.op_type
    warnings.append(
        f"a {op_type} in a subgraph cannot run, and the runtime would refuse a file that shows "
        "this. So that subgraph, and what it takes its sizes from, is not optimised. Export the "
        "model without that branch."
    )
    for frozen in hiding_places(original, list(failing)):
        draft.model.graph, draft.warnings[:] = copied(original, {}), warnings
        driver = Driver(draft, settings, rounded, frozen)
        outcome = driver.optimize()
        if not failing_nodes(driver.root):
            return outcome
    draft.model.graph, draft.warnings[:] = original, warnings
    return Outcome()
