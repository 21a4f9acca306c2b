"""Notice the large weights that several files of one batch hold, as a decoder and its twin do."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ort_convert.errors import ConvertError, listed
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.streams.payloads import Payload, checksum, chunks_of, head_of, length_of
from ort_convert.graph.streams.source import open_source
from ort_convert.graph.walk import all_graphs
from ort_convert.results import Report

LEAST_WEIGHT, LEAST_TOTAL = 1 << 14, 1 << 19  # In bytes.
HEAD = 256  # So many bytes tell most weights apart, which spares reading the rest.


def noting_shared_weights(reports: list[Report]) -> list[Report]:
    """The reports, with a note on those whose files hold the same large weights."""
    paths = [r.destination for r in reports if not r.error and r.output_bytes > LEAST_TOTAL]
    if len(paths) < 2:
        return reports
    alike = defaultdict(set)
    for path in paths:
        for key, _ in _large_weights(path):
            alike[key].add(path)
    holders = defaultdict(set)
    for path in {path for each in alike.values() if len(each) > 1 for path in each}:
        for key, payload in _large_weights(path):
            if len(alike[key]) > 1:
                holders[key, checksum(chunks_of(payload))].add(path)
    spare: dict[tuple[str, ...], int] = defaultdict(int)
    for ((length, _), _), each in holders.items():
        spare[tuple(sorted(each))] += length * (len(each) - 1)
    notes = {
        each: f"{listed(each)} hold the same weights, so {count:,} bytes are repeats. If one app "
        "ships them, as a decoder and its cached twin, a merged export stores those once"
        for each, count in sorted(spare.items())
        if count >= LEAST_TOTAL
    }
    return [
        replace(r, notes=(*r.notes, *(notes[each] for each in notes if r.destination in each)))
        for r in reports
    ]


def _large_weights(path: str) -> Iterator[tuple[tuple[int, int], Payload]]:
    """Each weight with a cheap key. Another machine may have written the file, out of our sight."""
    with suppress(ConvertError, OSError), open_source(path) as file:
        for graph in all_graphs(read_ort(file).model.graph):
            for payload in (tensor.payload for tensor in graph.initializers):
                if length_of(payload) >= LEAST_WEIGHT:
                    yield (length_of(payload), hash(head_of(payload, HEAD))), payload
