"""From ORT to ONNX: restore the source if a supplement allows it, else lift the tables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ort_convert.errors import UnsupportedModelError
from ort_convert.formats.storage.atomic import staged
from ort_convert.formats.storage.external import stage_side_files
from ort_convert.formats.storage.formats import require_ort
from ort_convert.formats.storage.ort_file import OrtFile, check_plain, read_ort
from ort_convert.formats.supplement.footer import read_footer
from ort_convert.formats.supplement.restore import StoredSideFile, Supplement
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Payload, length_of
from ort_convert.graph.streams.source import Source, open_source


class Decoded(NamedTuple):
    """An ONNX file that is yet to be written. The pieces can be read once."""

    pieces: Iterable[Payload]
    side_files: list[StoredSideFile]
    exact: bool
    warnings: list[str]
    traces_left_out: int = 0


def decode(source: Source, portable: bool, optimized: bool = False) -> Decoded:
    require_ort(source)
    footer = read_footer(source)
    if footer is None:
        file = read_ort(source)
        check_plain(source, file)
        return _lift(file, portable)
    supplement = Supplement(source, footer)
    if optimized or (portable and not _has_portable_source(source)):
        return _lift(read_ort(source), portable)
    return Decoded(supplement.pieces(), supplement.side_files, True, [], supplement.traces_left_out)


@contextmanager
def restored(source: Source, with_side_files: bool = True) -> Iterator[Source]:
    """The ONNX file that an ORT file was made from, in a temporary folder."""
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as scratch:
        path = Path(scratch, f"{Path(scratch).name}.onnx")  # No side file has such a name.
        decoded = decode(source, portable=False)
        with staged() as staging:
            if with_side_files:
                stage_side_files(staging, path, decoded.side_files)
            staging.write(path, ".onnx", decoded.pieces)
        with open_source(path) as original:
            yield original


def _has_portable_source(source: Source) -> bool:
    """The tables cannot tell: optimising adds the runtime's operators, and removes some."""
    from ort_convert.formats.storage.onnx_file import read_onnx
    from ort_convert.passes.lifting import is_portable

    with restored(source, with_side_files=False) as original:
        return is_portable(read_onnx(original).model)


def _lift(file: OrtFile, portable: bool) -> Decoded:
    from ort_convert.formats.onnx.write_model import write_model
    from ort_convert.passes.lifting import lift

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
