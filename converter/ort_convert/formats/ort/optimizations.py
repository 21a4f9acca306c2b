"""Saved fusions, which the runtime replays when it loads the file."""

import struct
from itertools import groupby

from ort_convert.formats.ort.builder import Builder, Ref
from ort_convert.formats.ort.reader import Table, required
from ort_convert.graph.model import SavedOptimization, Selection

ENTRY, RECORD = "RuntimeOptimizationRecordContainerEntry", "RuntimeOptimizationRecord"


def save_optimizations(builder: Builder, saved: list[SavedOptimization]) -> Ref | None:
    if not saved:
        return None
    entries = []
    # An optimiser replays its records in order, so the sort must be stable.
    in_order = sorted(saved, key=lambda record: record.optimizer)
    for optimizer, records in groupby(in_order, lambda record: record.optimizer):
        vector = builder.vector([_save_record(builder, record) for record in records])
        name = builder.string(optimizer)
        entries.append(
            builder.table(ENTRY, optimizer_name=name, runtime_optimization_records=vector)
        )
    return builder.table("RuntimeOptimizations", records=builder.vector(entries))


def load_optimizations(table: Table) -> list[SavedOptimization]:
    entries = table.children("records", ENTRY, _load_entry) or []
    return [record for entry in entries for record in entry]


def _load_entry(table: Table) -> list[SavedOptimization]:
    optimizer = required(table.text("optimizer_name"), "name of the saved optimiser")
    records = table.children("runtime_optimization_records", RECORD, _load_record) or []
    return [record._replace(optimizer=optimizer) for record in records]


def _save_record(builder: Builder, record: SavedOptimization) -> Ref:
    indices = struct.pack(f"<{len(record.node_indices)}I", *record.node_indices)
    selection = builder.table(
        "NodesToOptimizeIndices",
        node_indices=builder.array(indices, 4),
        **record.selection._asdict(),
    )
    return builder.table(
        RECORD,
        action_id=builder.string(record.action),
        nodes_to_optimize_indices=selection,
        produced_op_ids=builder.vector(builder.strings(record.produced)),
    )


def _load_record(table: Table) -> SavedOptimization:
    selected = table.child("nodes_to_optimize_indices", "NodesToOptimizeIndices", _load_selection)
    indices, selection = required(selected, "nodes of the saved optimisation")
    action, produced = table.text("action_id") or "", table.texts("produced_op_ids") or []
    return SavedOptimization("", indices, action, selection, tuple(produced))


def _load_selection(table: Table) -> tuple[tuple[int, ...], Selection]:
    selection = Selection(*map(table.scalar, Selection._fields))
    return table.numbers("node_indices", "I") or (), selection
