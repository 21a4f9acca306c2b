"""Types of values, and the named values of a graph."""

from collections.abc import Sequence

from ort_convert.formats.ort.builder import Builder, Ref
from ort_convert.formats.ort.generated.ort_generated import DimensionValueType, TypeInfoValue
from ort_convert.formats.ort.reader import Table, damaged, required
from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.value_types import Dimension, MapType, SequenceType, TensorType, ValueType


def save_value_infos(builder: Builder, types: dict[str, ValueType]) -> Sequence[Ref]:
    return builder.tables(
        "ValueInfo",
        len(types),
        name=builder.strings(types),
        type=builder.shared(save_type, list(types.values())),
    )


def load_value_info(table: Table) -> tuple[str, ValueType | None]:
    name = required(table.text("name"), "name of the value")
    value_type = table.child("type", "TypeInfo", load_type)
    return name, required(value_type, "type of the value") if name else None


def save_type(builder: Builder, value_type: ValueType) -> Ref:
    if isinstance(value_type, SequenceType):
        (item,) = builder.shared(save_type, [value_type.item])
        tag, value = TypeInfoValue.sequence_type, builder.table("SequenceType", elem_type=item)
    elif isinstance(value_type, MapType):
        (item,) = builder.shared(save_type, [value_type.value])
        tag = TypeInfoValue.map_type
        value = builder.table("MapType", key_type=value_type.key, value_type=item)
    else:
        assert isinstance(value_type, TensorType), "lowering refuses the other types"
        tag, value = TypeInfoValue.tensor_type, _save_tensor_type(builder, value_type)
    denotation = builder.optional_string(value_type.denotation)
    return builder.table("TypeInfo", denotation=denotation, value_type=tag, value=value)


def load_type(table: Table) -> ValueType:
    tag = table.scalar("value_type")
    value: TensorType | SequenceType | MapType | None = None
    if tag == TypeInfoValue.tensor_type:
        value = table.child("value", "TensorTypeAndShape", _load_tensor_type)
    elif tag == TypeInfoValue.sequence_type:
        value = table.child("value", "SequenceType", _load_sequence_type)
    elif tag == TypeInfoValue.map_type:
        value = table.child("value", "MapType", _load_map_type)
    value = required(value, "tensor, sequence or map in the type")
    denotation = table.text("denotation")
    return value._replace(denotation=denotation) if denotation else value


def _load_sequence_type(table: Table) -> SequenceType:
    item = table.child("elem_type", "TypeInfo", load_type)
    return SequenceType(required(item, "element type of the sequence"))


def _load_map_type(table: Table) -> MapType:
    value = table.child("value_type", "TypeInfo", load_type)
    return MapType(_load_element(table, "key_type"), required(value, "value type of the map"))


def _save_tensor_type(builder: Builder, tensor: TensorType) -> Ref:
    shape = None
    if tensor.shape is not None:
        meanings = tensor.dim_denotations or [""] * len(tensor.shape)
        dims = builder.shared(_save_dimension, list(zip(tensor.shape, meanings, strict=True)))
        shape = builder.table("Shape", dim=builder.vector(dims))
    return builder.table("TensorTypeAndShape", elem_type=tensor.element, shape=shape)


def _load_tensor_type(table: Table) -> TensorType:
    element = _load_element(table, "elem_type")
    dims = table.child("shape", "Shape", _load_shape)
    if dims is None:
        return TensorType(element)
    meanings = tuple(meaning for _, meaning in dims)
    return TensorType(element, tuple(dim for dim, _ in dims), "", meanings if any(meanings) else ())


def _load_element(table: Table, field: str) -> int:
    element: int = table.scalar(field)
    if element not in ELEMENTS:
        raise damaged(f"unknown element type {element}")
    return element


def _load_shape(table: Table) -> list[tuple[Dimension, str]]:
    return table.children("dim", "Dimension", _load_dimension) or []


def _save_dimension(builder: Builder, described: tuple[Dimension, str]) -> Ref:
    dim, denotation = described
    value = None
    if isinstance(dim, int):
        value = builder.table("DimensionValue", dim_type=DimensionValueType.VALUE, dim_value=dim)
    elif dim is not None:
        symbol = builder.string(dim)
        value = builder.table("DimensionValue", dim_type=DimensionValueType.PARAM, dim_param=symbol)
    return builder.table("Dimension", value=value, denotation=builder.optional_string(denotation))


def _load_dimension(table: Table) -> tuple[Dimension, str]:
    dim = table.child("value", "DimensionValue", _load_dimension_value)
    return dim, table.text("denotation") or ""


def _load_dimension_value(table: Table) -> Dimension:
    kind = table.scalar("dim_type")
    if kind == DimensionValueType.VALUE:
        size: int = table.scalar("dim_value")
        return size if size >= 0 else None
    return table.text("dim_param") or None if kind == DimensionValueType.PARAM else None
