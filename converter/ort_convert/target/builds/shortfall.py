"""What a given build lacks of the kernels that a model or another config needs."""

from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet

from ort_convert.errors import printable
from ort_convert.graph.model import canonical_domain
from ort_convert.target.builds import kernel_types, operator_config
from ort_convert.target.builds.borrowing import Loan, loans_of_config
from ort_convert.target.builds.operator_config import Operator, OperatorConfig, Position, TypeName
from ort_convert.target.builds.requirements import KernelNeed, NeededWhen
from ort_convert.target.operators.catalogue import find_schema, kernel_span

# A build that can replay fusions adds these with all their types, for its own layout passes.
LAYOUT_OPERATORS = {
    *((kernel_types.STANDARD, name) for name in ("Gather", "Squeeze", "Transpose", "Unsqueeze")),
    *((kernel_types.MICROSOFT, name) for name in ("NhwcMaxPool", "QLinearConv")),
}


def model_shortfall(build: OperatorConfig, needs: set[KernelNeed]) -> tuple[list[str], list[str]]:
    """List what the build lacks, and warn of what it lacks only below the default level."""
    needs = {n for n in needs if n.when == NeededWhen.ALWAYS or n.operator not in LAYOUT_OPERATORS}
    unmoved = {need for need in needs if need.when == NeededWhen.REPLAYED_WITHOUT_NHWC}
    missing = _lacks(build, needs - unmoved)
    missing += _unserved(build, (loan for need in needs for loan in need.loans))
    warnings = [
        f"the build lacks {lack}, which a session needs only if it replays saved fusions below "
        "the optimisation level `layout`. Add it if the app lowers the level."
        for lack in _lacks(build, unmoved)
        if lack not in missing
    ]
    return missing, warnings


def config_shortfall(build: OperatorConfig, needed: OperatorConfig) -> list[str]:
    """List what a build from `needed` would have, and this build lacks."""
    missing = _lacks(build, _needs_in(needed)) + _unserved(build, loans_of_config(needed))
    if not needed.keeps_all_operators:
        return missing
    if not build.keeps_all_operators:
        return ["all operators"]
    if build.global_types is None:
        return []
    if needed.global_types is None:
        return ["types of all operators: the build limits them, and all are needed"]
    return [f"type {t} for all operators" for t in sorted(needed.global_types - build.global_types)]


def _needs_in(config: OperatorConfig) -> Iterator[KernelNeed]:
    for operator, opsets in config.opsets.items():
        for opset in opsets:
            yield KernelNeed(operator, opset, ())
            for position in kernel_types.limited_by(operator, opset):
                listed = _listed(config, operator, position)
                names: Iterable[TypeName | None] = [None] if listed is None else listed
                if position in (kernel_types.AS_FLOAT, kernel_types.AS_PAIR):
                    names = [position.slot] if listed is None or position.slot in listed else []
                yield from (KernelNeed(operator, opset, ((position, name),)) for name in names)


def _lacks(build: OperatorConfig, needs: Iterable[KernelNeed]) -> list[str]:
    """Describe what is missing, sorted by operator. An operator's opsets come before its types."""
    found: set[tuple[Operator, Position, int, str]] = set()
    for operator, opset, types, *_ in needs:
        if not build.keeps_all_operators and not _keeps(build, operator, opset):
            lack = f"operator {operator.domain};{opset};{operator.name}"
            found.add((operator, Position("", ""), opset, lack))
        found |= {
            (operator, position, 0, _describe(operator, position, name))
            for position, name in types
            if not _allows(build, operator, position, name)
        }
    return list(dict.fromkeys(printable(lack) for *_, lack in sorted(found)))


def _unserved(build: OperatorConfig, loans: Iterable[Loan]) -> list[str]:
    found = set()
    for loan in loans:
        operator, position, _ = loan.lender
        if not loan.is_served_by(_listed(build, operator, position)):
            lack = _describe(operator, position, loan.type)
            found.add(f"{lack}, as {loan.borrower.name} borrows that kernel")
    return sorted(found)


def _describe(operator: Operator, position: Position, name: TypeName | None) -> str:
    label = ";".join(operator)
    if position == kernel_types.AS_PAIR:
        return (
            f"kernels of {label}: the build drops them under any {operator_config.GLOBAL_TYPES}. "
            "Give types per operator instead"
        )
    if name is None:
        return f"types of {label}: the build limits them, and all are needed"
    is_value = position not in (kernel_types.TRIPLE, kernel_types.AS_FLOAT)
    where = f" {position.side.removesuffix('s')} {position.slot}" if is_value else ""
    return f"type {name if isinstance(name, str) else ', '.join(name)} for {label}{where}"


def _keeps(build: OperatorConfig, operator: Operator, opset: int) -> bool:
    """A kernel stays when any listed opset lies in its range of versions."""

    listed = build.opsets.get(operator, set())
    if (schema := find_schema(canonical_domain(operator.domain), operator.name, opset)) is None:
        return bool(listed)
    first, last = kernel_span(schema.domain, schema.name, schema.since_version)
    return any(first <= version <= last for version in listed)


def _listed(
    config: OperatorConfig, operator: Operator, position: Position
) -> AbstractSet[TypeName] | None:
    """The types that the config lists here, or None if it sets no limit."""
    if config.global_types is not None:
        return config.global_types
    return config.types.get(operator, {}).get(position)


def _allows(
    build: OperatorConfig, operator: Operator, position: Position, name: TypeName | None
) -> bool:
    listed = _listed(build, operator, position)
    if listed is None or name in kernel_types.ALWAYS_KEPT.get((operator, position), ()):
        return True
    if build.global_types is not None and isinstance(name, tuple):
        return build.global_types.issuperset(name)
    return name in listed
