"""Where the parts of a model lie in its ONNX file: what the supplement may leave out."""

from array import array
from typing import NamedTuple

from ort_convert.errors import ConvertError
from ort_convert.formats.onnx.numbers import NumberEncoding
from ort_convert.graph.streams.payloads import FileRange, Payload
from ort_convert.graph.streams.source import SideFile


class NumberRun(NamedTuple):
    """Where the numbers of a tensor or a list lie in the file, and how they are encoded there."""

    offset: int
    length: int
    payload: Payload
    encoding: NumberEncoding


class SourceMap:
    def __init__(self) -> None:
        self.string_offsets = array("q")
        self.strings: list[str] = []
        self.data: list[NumberRun] = []
        self.external: dict[SideFile, list[FileRange]] = {}
        self.external_errors: list[ConvertError] = []

    def check_external_data(self) -> None:
        if self.external_errors:
            raise self.external_errors[0]
