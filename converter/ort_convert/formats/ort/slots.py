"""Each field's slot, width and default, learnt from flatc's bindings.

The builder and the reader stand in for the generated code, which is several times too slow and
checks no bounds. They know nothing of the schema but what this module finds.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ort_convert.formats.ort.generated import ort_generated, supplement_generated

OFFSET = "offset"
# From the type in the name of a builder method to a `struct` code.
CODES = {
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Int32": "i",
    "Uint32": "I",
    "Int64": "q",
    "Uint64": "Q",
    "Float32": "f",
    "UOffsetTRelative": OFFSET,
}


class Slot(NamedTuple):
    number: int
    code: str
    default: float


class _Recorder:
    """Takes the builder's place in a generated `TableAddField`, to see what that calls."""

    slot: Slot

    def __getattr__(self, method: str) -> Callable[[int, object, float], None]:
        def record(number: int, _value: object, default: float) -> None:
            code = CODES[method.removeprefix("Prepend").removesuffix("Slot")]
            self.slot = Slot(number, code, default)

        return record


@cache
def slot(table: str, field: str) -> Slot:
    bindings = ort_generated if hasattr(ort_generated, table) else supplement_generated
    recorder = _Recorder()
    getattr(bindings, f"{table}Add{field.title().replace('_', '')}")(recorder, 0)
    return recorder.slot
