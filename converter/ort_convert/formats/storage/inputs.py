"""Open whatever a caller may pass as a model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.streams.source import Source, StrPath, open_source

if TYPE_CHECKING:
    from onnx import ModelProto

ModelInput: TypeAlias = "StrPath | bytes | bytearray | memoryview | ModelProto"


@contextmanager
def open_input(model: ModelInput) -> Iterator[Source]:
    if isinstance(model, str | os.PathLike):
        with open_source(model) as source:
            yield source
    elif isinstance(model, bytes | bytearray | memoryview):
        yield Source.of_bytes(bytes(model))
    else:
        yield Source.of_bytes(_serialized(model))


def _serialized(model: "ModelProto") -> bytes:
    from google.protobuf.message import EncodeError
    from onnx import ModelProto

    if not isinstance(model, ModelProto):
        raise TypeError(f"expected a path, bytes or a ModelProto, not {type(model).__name__}")
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise UnsupportedModelError(
            "protobuf cannot serialise the model: it has 2 GiB or more, where the ORT format ends "
            "too. Quantise or split it."
        ) from None
