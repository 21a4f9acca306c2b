"""Find the tables and matrices that were one weight, until the optimiser folded a copy."""

from ort_convert.graph.streams.origins import Action, origins_of
from ort_convert.graph.streams.payloads import Payload
from ort_convert.passes.compressing.uses import Role, WeightUse


def tied_again(groups: dict[Payload, list[WeightUse]]) -> list[list[WeightUse]]:
    """Join each table's uses to those of its product, whose copy then serves both."""
    products = {
        _original(uses[0]): uses
        for uses in groups.values()
        if all(use.role is Role.PRODUCT for use in uses)
    }
    kept = []
    for uses in groups.values():
        is_table = all(
            use.role is Role.TABLE and use.tensor.dims == uses[0].tensor.dims for use in uses
        )
        if is_table and (tied := products.get(_original(uses[0]))):
            first = tied[0]
            tied += (
                use._replace(
                    tensor=first.tensor, outputs=first.outputs, is_turned=first.is_by_column
                )
                for use in uses
            )
        else:
            kept.append(uses)
    return kept


def _original(use: WeightUse) -> tuple[Payload, tuple[int, ...], bool]:
    """What was widened or transposed, its shape there, and whether an output has a column of it."""
    payload, dims, is_by_column = use.tensor.payload, use.tensor.dims, use.is_by_column
    while len(origins := origins_of(payload)) == 1 and len(origins[0].steps) == 1:
        origin, step = origins[0], origins[0].steps[0]
        if step.action is Action.PERMUTE and step.numbers[1:] == (*dims, 1, 0):
            dims, is_by_column = dims[::-1], not is_by_column
        elif step.action is not Action.CAST or origin.inexact_width:
            break
        payload = origin.parent
    return payload, dims, is_by_column
