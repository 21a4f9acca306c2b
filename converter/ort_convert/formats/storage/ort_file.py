"""Read the tables of an ORT file, and find where its plain part ends."""

from typing import NamedTuple

from ort_convert.formats.ort.models import load_session
from ort_convert.formats.ort.reader import Reader
from ort_convert.formats.supplement.footer import damaged_supplement, find_header, read_footer
from ort_convert.graph.model import OrtModel
from ort_convert.graph.streams.source import Source


class OrtFile(NamedTuple):
    model: OrtModel
    plain_length: int  # All of the file, unless a supplement follows, whole or not.
    table_count: int
    table_depth: int
    data_size: int  # Of tensors and attributes, with those that are shared counted each time.


def read_ort(source: Source) -> OrtFile:
    reader = Reader(source)
    model = reader.root("InferenceSession", load_session)
    footer = read_footer(source)
    if footer and footer.fits(source) and footer.plain_length >= reader.extent:
        plain_length = footer.plain_length
    else:
        plain_length = find_header(source, reader.extent) or source.size
    return OrtFile(model, plain_length, reader.visits, reader.deepest, reader.data_size)


def check_plain(source: Source, file: OrtFile) -> None:
    """A file without a footer must not have the start of a supplement either."""
    if file.plain_length < source.size:
        raise damaged_supplement("its end is cut off or overwritten")
