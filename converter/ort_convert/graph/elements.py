"""Element types of tensors. ONNX and ORT number them alike."""

from typing import NamedTuple

FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE = range(1, 12)
UINT32, UINT64, COMPLEX64, COMPLEX128, BFLOAT16 = range(12, 17)
FIRST_FLOAT8 = 17
UINT4, INT4 = 21, 22
LAST_STORABLE = 20  # The format's enum ends with the four float8 types.


class Element(NamedTuple):
    name: str
    bits: int
    field: str  # Where a TensorProto without raw_data keeps its numbers.
    signed: bool = False


ELEMENTS = {
    FLOAT: Element("float", 32, "float_data"),
    UINT8: Element("uint8", 8, "int32_data"),
    INT8: Element("int8", 8, "int32_data", signed=True),
    UINT16: Element("uint16", 16, "int32_data"),
    INT16: Element("int16", 16, "int32_data", signed=True),
    INT32: Element("int32", 32, "int32_data", signed=True),
    INT64: Element("int64", 64, "int64_data", signed=True),
    STRING: Element("string", 0, "string_data"),
    BOOL: Element("bool", 8, "int32_data"),
    FLOAT16: Element("float16", 16, "int32_data"),
    DOUBLE: Element("double", 64, "double_data"),
    UINT32: Element("uint32", 32, "uint64_data"),
    UINT64: Element("uint64", 64, "uint64_data"),
    COMPLEX64: Element("complex64", 64, "float_data"),
    COMPLEX128: Element("complex128", 128, "double_data"),
    BFLOAT16: Element("bfloat16", 16, "int32_data"),
    17: Element("float8e4m3fn", 8, "int32_data"),
    18: Element("float8e4m3fnuz", 8, "int32_data"),
    19: Element("float8e5m2", 8, "int32_data"),
    20: Element("float8e5m2fnuz", 8, "int32_data"),
    UINT4: Element("uint4", 4, "int32_data"),
    INT4: Element("int4", 4, "int32_data"),
    23: Element("float4e2m1", 4, "int32_data"),
    24: Element("float8e8m0", 8, "int32_data"),
    25: Element("uint2", 2, "int32_data"),
    26: Element("int2", 2, "int32_data"),
    27: Element("float6e2m3", 6, "int32_data"),
    28: Element("float6e3m2", 6, "int32_data"),
}
ELEMENT_NUMBERS = {element.name: number for number, element in ELEMENTS.items()}


def element_name(number: int) -> str:
    return ELEMENTS[number].name if number in ELEMENTS else f"type {number}"
