"""The road from ORT to ONNX: restore the source if a supplement allows it, else lift the tables."""

from collections.abc import Iterable
from typing import NamedTuple

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.model import Model
from ort_convert.storage.formats import require_ort
from ort_convert.storage.ort_file import OrtFile, check_plain, read_ort
from ort_convert.streams.payloads import SIZE_LIMIT, Payload, length_of
from ort_convert.streams.source import Source
from ort_convert.supplement.footer import read_footer
from ort_convert.supplement.restore import StoredSideFile, Supplement


class Decoded(NamedTuple):
    """An ONNX file that is yet to be written. The pieces can be read once."""

    pieces: Iterable[Payload]
    side_files: list[StoredSideFile]
    exact: bool
    warnings: list[str]


def decode(source: Source, portable: bool) -> Decoded:
    require_ort(source)
    footer = read_footer(source)
    if footer is None:
        file = read_ort(source)
        check_plain(source, file)
        return _lift(file, portable)
    supplement = Supplement(source, footer)
    if portable and not _is_portable((file := read_ort(source)).model):
        return _lift(file, portable)
    return Decoded(supplement.pieces(), supplement.side_files, True, [])


def _is_portable(model: Model) -> bool:
    from ort_convert.lifting import is_portable

    return is_portable(model)


def _lift(file: OrtFile, portable: bool) -> Decoded:
    from ort_convert.lifting import lift
    from ort_convert.onnx_format.write_model import write_model

    _check_size(file.data_size)
    lifted = lift(file.model, portable)
    pieces = write_model(lifted.model)
    _check_size(sum(map(length_of, pieces)))
    return Decoded(pieces, [], False, lifted.warnings)


def _check_size(size: int) -> None:
    if size > SIZE_LIMIT:
        raise UnsupportedModelError(
            f"the ONNX model would have {size:,} bytes or more, and protobuf ends at 2 GiB. Keep "
            "the original ONNX model."
        )
