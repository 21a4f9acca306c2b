"""Our optimiser: rules that keep a model's function, applied stage by stage."""

from ort_convert.passes.optimizing import rules as _families  # noqa: F401  # The import fills RULES.
from ort_convert.passes.optimizing.context import Policy
from ort_convert.passes.optimizing.driver import Driver, Outcome
from ort_convert.passes.optimizing.failing_branches import failing_nodes, values_to_freeze
from ort_convert.passes.optimizing.rule import RULES
from ort_convert.passes.rewriting.draft import Draft

__all__ = ["RULES", "Outcome", "Policy", "optimize"]


def optimize(draft: Draft, policy: Policy, rounded: set[str]) -> tuple[Draft, Outcome]:
    """Rewrite the draft. If that shows a branch to fail, start again and leave more as it is.

    `rounded` has the results of the products whose input may be rounded to bytes.
    """
    has_subgraphs = any(node.operation.subgraphs for node in draft.model.graph.nodes)
    original = draft.copy() if has_subgraphs else None
    driver = Driver(draft, policy, rounded, frozen=set())
    outcome = driver.optimize()
    if not original or not (failing := failing_nodes(driver.root)):
        return draft, outcome
    op_type = next(iter(failing.values())).operation.op_type
    original.warnings.append(
        f"a {op_type} in a subgraph cannot run, and the runtime would refuse a file that shows "
        "this. So that subgraph, and what it takes its sizes from, is not optimised. Export the "
        "model without that branch."
    )
    for frozen in values_to_freeze(original.model.graph, list(failing)):
        driver = Driver(original.copy(), policy, rounded, frozen)
        outcome = driver.optimize()
        if not failing_nodes(driver.root):
            return driver.draft, outcome
    return original, Outcome()
