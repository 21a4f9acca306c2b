"""Read the tables of an ORT file, and find where its bare part ends."""

from typing import NamedTuple

from ort_convert.formats.ort.models import load_session
from ort_convert.formats.ort.reader import Reader
from ort_convert.formats.supplement.footer import damaged_supplement, find_header, read_footer
from ort_convert.graph.model import OrtModel
from ort_convert.graph.streams.source import Source


class OrtFile(NamedTuple):
    model: OrtModel
    bare_length: int  # The bytes before the supplement, be that whole or damaged.
    table_count: int
    table_depth: int
    data_size: int  # The bytes of tensors and attributes. Shared ones count at each use.


def read_ort(source: Source) -> OrtFile:
    reader = Reader(source)
    model = reader.root("InferenceSession", load_session)
    footer = read_footer(source)
    if footer and footer.fits(source) and footer.bare_length >= reader.extent:
        bare_length = footer.bare_length
    else:
        bare_length = find_header(source, reader.extent) or source.size
    return OrtFile(model, bare_length, reader.visits, reader.deepest, reader.data_size)


def check_not_cut_off(source: Source, file: OrtFile) -> None:
    """Refuse a file that has the start of a supplement, but not its footer."""
    if file.bare_length < source.size and not read_footer(source):
        raise damaged_supplement("its end is cut off or overwritten")
