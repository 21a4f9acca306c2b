"""Dense and sparse tensors."""

from collections.abc import Sequence

from ort_convert.errors import UnsupportedModelError
from ort_convert.formats.ort.builder import Builder, Ref
from ort_convert.formats.ort.reader import Table, damaged, required
from ort_convert.graph.elements import ELEMENTS, STRING
from ort_convert.graph.model import MAX_RANK, SparseTensor, Tensor


def save_dims(builder: Builder, dims: tuple[int, ...]) -> Ref:
    return builder.array(b"".join([dim.to_bytes(8, "little", signed=True) for dim in dims]), 8)


def load_dims(table: Table, owner: str) -> tuple[int, ...]:
    dims = required(table.numbers("dims", "q"), f"dims of the {owner}")
    if len(dims) > MAX_RANK or min(dims, default=0) < 0:
        raise damaged(f"the {owner}'s dims are negative, or more than {MAX_RANK}")
    return dims


def save_tensors(builder: Builder, tensors: Sequence[Tensor]) -> list[Ref]:
    numeric = [tensor for tensor in tensors if tensor.element != STRING]
    textual = [tensor for tensor in tensors if tensor.element == STRING]
    raw_data = builder.shared(Builder.payload, [tensor.payload for tensor in numeric])
    string_data = builder.string_vectors([tensor.strings for tensor in textual])
    saved = (
        iter(_save_alike(builder, numeric, raw_data=raw_data)),
        iter(_save_alike(builder, textual, string_data=string_data)),
    )
    return [next(saved[tensor.element == STRING]) for tensor in tensors]


def _save_alike(builder: Builder, tensors: list[Tensor], **data: list[Ref]) -> Sequence[Ref]:
    if not tensors:
        return ()
    return builder.tables(
        "Tensor",
        len(tensors),
        name=builder.strings([tensor.name for tensor in tensors]),
        doc_string=builder.optional_strings([tensor.doc_string for tensor in tensors]),
        dims=builder.shared(save_dims, [tensor.dims for tensor in tensors]),
        data_type=[tensor.element for tensor in tensors],
        **data,
    )


def save_tensor(builder: Builder, tensor: Tensor) -> Ref:
    return save_tensors(builder, [tensor])[0]


def load_tensor(table: Table) -> Tensor:
    tensor = Tensor(
        name=table.text("name") or "",
        doc_string=table.text("doc_string") or "",
        dims=load_dims(table, "tensor"),
        element=table.scalar("data_type"),
    )
    if tensor.element not in ELEMENTS:
        raise damaged(f"unknown element type {tensor.element}")
    if tensor.element == STRING:
        strings = required(table.texts("string_data", is_data=True), "string data of the tensor")
        if len(strings) != tensor.element_count:
            raise damaged(f"{len(strings):,} strings do not fit the shape {list(tensor.dims)}")
        return tensor._replace(strings=tuple(strings))
    payload = table.byte_range("raw_data")
    if payload is None and table.scalar("external_data_offset") >= 0:
        raise UnsupportedModelError(
            "the data lies in another file, as in a training checkpoint. Export the model for "
            "inference."
        )
    payload = required(payload, "raw data of the tensor")
    if payload.length != tensor.expected_length:
        raise damaged(f"{payload.length:,} bytes of data do not fit the shape {list(tensor.dims)}")
    return tensor._replace(payload=payload)


def save_sparse_tensor(builder: Builder, sparse: SparseTensor) -> Ref:
    return builder.table(
        "SparseTensor",
        values=save_tensor(builder, sparse.values),
        indices=save_tensor(builder, sparse.indices),
        dims=save_dims(builder, sparse.dims),
    )


def load_sparse_tensor(table: Table) -> SparseTensor:
    values = required(table.child("values", "Tensor", load_tensor), "values of the sparse tensor")
    required(values.name or None, "name of the sparse tensor")
    indices = table.child("indices", "Tensor", load_tensor)
    return SparseTensor(
        values,
        required(indices, "indices of the sparse tensor"),
        load_dims(table, "sparse tensor"),
    )
