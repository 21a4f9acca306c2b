"""Gather one graph's initializers and Constant nodes, which the format holds as initializers."""

from functools import cached_property

from ort_convert.errors import ConvertError, InvalidModelError, Reporter, UnsupportedModelError
from ort_convert.graph.elements import INT4, UINT4
from ort_convert.graph.model import (
    FIRST_IR_WITH_FREE_INITIALIZERS,
    Graph,
    Node,
    Operation,
    SparseTensor,
    Tensor,
)
from ort_convert.graph.value_types import TensorType, types_agree
from ort_convert.graph.walk import defined_names, initializer_place, needed_names, renamed_sparse
from ort_convert.target.checks.tensors import check_payload, check_tensor, constant_tensor
from ort_convert.target.operators.contents import KnownContents


class ConstantCollector:
    """Adds the constants of `source` to `result`, and keeps their values for inference."""

    def __init__(self, source: Graph, result: Graph, known: KnownContents, repacks: bool) -> None:
        self._repacks = repacks
        self._source = source
        self._result = result
        self._values = known.constants
        self._nodes: dict[Operation, tuple[Tensor | SparseTensor, TensorType]] = {}

    @cached_property
    def _unused(self) -> set[str]:
        """An unused constant that the format cannot hold is left out, not refused."""
        return defined_names(self._source) - needed_names(self._source)

    def add_initializers(self, ir_version: int, place: str, report: Reporter) -> None:
        source = self._source
        tensors: list[Tensor | SparseTensor] = [*source.initializers, *source.sparse_initializers]
        # Of several tensors with one name, the runtime takes the last.
        for name, index in {tensor.name: index for index, tensor in enumerate(tensors)}.items():
            try:
                self._add_initializer(tensors[index], ir_version)
            except ConvertError as error:
                if isinstance(error, InvalidModelError) or name not in self._unused:
                    report(error.within(initializer_place(place, source, index)))
                    self._result.types.setdefault(name, tensors[index].type)

    def _add_initializer(self, tensor: Tensor | SparseTensor, ir_version: int) -> None:
        name, result = tensor.name, self._result
        if not name:
            raise InvalidModelError("the initializer has no name. Export the model again.")
        self._check(tensor, name)
        if isinstance(tensor, SparseTensor):
            result.sparse_initializers.append(tensor)
        else:
            plain = tensor._replace(doc_string="") if tensor.doc_string else tensor
            result.initializers.append(plain)
        fed_as = result.types.get(name)
        if fed_as and not types_agree(fed_as, tensor.type):
            raise InvalidModelError(
                "its type or shape contradicts the input of the same name. Export the model again."
            )
        result.types[name] = fed_as or tensor.type
        is_constant = not fed_as or ir_version < FIRST_IR_WITH_FREE_INITIALIZERS
        if is_constant and isinstance(tensor, Tensor):
            self._values[name] = tensor

    def _check(self, tensor: Tensor | SparseTensor, name: str) -> None:
        is_repacked = self._repacks and tensor.type.element in (INT4, UINT4)
        if is_repacked and isinstance(tensor, Tensor) and name not in self._unused:
            check_payload(tensor)
        else:
            check_tensor(tensor)

    def add_node(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.inputs or not node.outputs[0]:
            raise InvalidModelError("Constant takes no input and one output. Export it again.")
        name, result = node.outputs[0], self._result
        known = self._nodes.get(node.operation)
        if known is None:
            value = constant_tensor(node.operation)
            try:
                self._check(value, name)
            except UnsupportedModelError:
                if name in self._unused:
                    return
                raise
            known = self._nodes[node.operation] = (value, value.type)
        value, result.types[name] = known
        if isinstance(value, SparseTensor):
            result.sparse_initializers.append(renamed_sparse(value, name))
        else:
            result.initializers.append(Tensor(name, *value[1:5]))
            self._values[name] = value
