"""Carry a supplement over to the same model without its traces. Its recipes stay as they are."""

from bisect import bisect_right

from ort_convert.formats.onnx.source_map import SourceMap
from ort_convert.formats.ort.builder import Flatbuffer
from ort_convert.formats.supplement.restore import Supplement
from ort_convert.formats.supplement.subtract import Body, assembled
from ort_convert.graph.streams.payloads import FileRange, Payload, Stretch, read_all
from ort_convert.graph.streams.spliced import Spliced


def carried_over(
    old: Supplement, source: Spliced, source_map: SourceMap, plain: Flatbuffer, traces_left_out: int
) -> list[Payload]:
    """The whole file. `plain` is built of the old file's tensors, and `source` of its source."""
    sites = old.sites()
    offsets = source.moved([site.offset for site in sites])
    sites = [site._replace(offset=at) for site, at in zip(sites, offsets, strict=True)]
    body = _Relocating(plain, old.tables_length)
    return assembled(source, source_map, body, sites, old.side_files, traces_left_out)


class _Relocating(Body):
    """Finds the ranges of the old file in the new one."""

    def __init__(self, plain: Flatbuffer, tables_length: int) -> None:
        super().__init__(plain)
        self._tables_length = tables_length
        self._tensors = {t.offset: t for t in plain.tensors if isinstance(t, FileRange)}
        self._starts = sorted(self._tensors)
        self._spare: dict[tuple[int, int], FileRange] = {}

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
        return super().position(self._spare.setdefault((start, length), payload))
