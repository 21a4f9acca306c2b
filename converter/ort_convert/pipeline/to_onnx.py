"""From ORT to ONNX: restore the source if a supplement allows it, else lift the tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ort_convert.errors import UnsupportedModelError
from ort_convert.formats.storage.atomic import staged
from ort_convert.formats.storage.external import stage_side_files
from ort_convert.formats.storage.formats import require_ort
from ort_convert.formats.storage.ort_file import check_not_cut_off, read_ort
from ort_convert.formats.supplement.restore import StoredSideFile, Supplement, open_supplement
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Payload, total_length
from ort_convert.graph.streams.source import Source, open_source


class Decoded(NamedTuple):
    """An ONNX file that is yet to be written. The pieces can be read once."""

    pieces: Iterable[Payload]
    side_files: list[StoredSideFile]
    exact: bool
    warnings: list[str]
    traces_left_out: int = 0


def decode(source: Source, portable: bool = False, optimized: bool = False) -> Decoded:
    require_ort(source)
    supplement = open_supplement(source)
    if not supplement or optimized or (portable and not _has_portable_source(supplement)):
        return _lift(source, portable)
    return Decoded(supplement.pieces(), supplement.side_files, True, [], supplement.traces_left_out)


@contextmanager
def temporary_onnx(
    pieces: Iterable[Payload], side_files: Sequence[StoredSideFile] = ()
) -> Iterator[Source]:
    """Write an ONNX file and its side files into a temporary folder, and open it."""
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as scratch:
        path = Path(scratch, f"{Path(scratch).name}.onnx")  # No side file has such a name.
        with staged() as staging:
            stage_side_files(staging, path, side_files)
            staging.write(path, ".onnx", pieces)
        with open_source(path) as original:
            yield original


def _has_portable_source(supplement: Supplement) -> bool:
    """Only the source can tell, since optimising adds and removes the runtime's own operators."""
    from ort_convert.formats.storage.onnx_file import read_onnx
    from ort_convert.passes.lifting import is_portable

    with temporary_onnx(supplement.pieces()) as original:
        return is_portable(read_onnx(original).model)


def _lift(source: Source, portable: bool) -> Decoded:
    from ort_convert.formats.onnx.write_model import write_model
    from ort_convert.passes.lifting import lift

    file = read_ort(source)
    check_not_cut_off(source, file)
    _check_size(file.data_size)
    lifted = lift(file.model, portable)
    pieces = write_model(lifted.model)
    _check_size(total_length(pieces))
    return Decoded(pieces, [], False, lifted.warnings)


def _check_size(size: int) -> None:
    if size > SIZE_LIMIT:
        raise UnsupportedModelError(
            f"the ONNX model would have {size:,} bytes or more, and protobuf ends at 2 GiB. Keep "
            "the original ONNX model."
        )
