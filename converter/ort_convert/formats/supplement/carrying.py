"""Carry a supplement over to the same model without its traces. Its recipes stay as they are."""

from bisect import bisect_right

from ort_convert.formats.onnx.source_map import SourceMap
from ort_convert.formats.ort.builder import Flatbuffer
from ort_convert.formats.supplement.restore import Supplement
from ort_convert.formats.supplement.subtract import SpareData, assembled
from ort_convert.graph.streams.payloads import FileRange, Payload, Stretch, read_all
from ort_convert.graph.streams.spliced import Spliced


def carried_over(
    old: Supplement, source: Spliced, source_map: SourceMap, bare: Flatbuffer, traces_left_out: int
) -> list[Payload]:
    """The whole file. `bare` holds the old file's tensors, and `source` is its source, edited."""
    runs = old.number_runs()
    offsets = source.moved([run.offset for run in runs])
    runs = [run._replace(offset=at) for run, at in zip(runs, offsets, strict=True)]
    spare = _Relocating(bare, old.tables_length)
    return assembled(source, source_map, spare, runs, old.side_files, traces_left_out)


class _Relocating(SpareData):
    """Finds the ranges of the old file in the new one."""

    def __init__(self, bare: Flatbuffer, tables_length: int) -> None:
        super().__init__(bare)
        self._tables_length = tables_length
        self._tensors = {t.offset: t for t in bare.tensors if isinstance(t, FileRange)}
        self._starts = sorted(self._tensors)
        self._ranges: dict[tuple[int, int], FileRange] = {}

    def position(self, payload: Payload) -> int:
        if not isinstance(payload, FileRange):
            return super().position(payload)
        start, length = payload.offset, payload.length
        if index := bisect_right(self._starts, start):
            tensor = self._tensors[self._starts[index - 1]]
            if start + length <= tensor.offset + tensor.length:
                return super().position(Stretch(tensor, start - tensor.offset, length))
        if start < self._tables_length:  # The numbers of an attribute are known by their bytes.
            return super().position(read_all(payload))
        return super().position(self._ranges.setdefault((start, length), payload))
