"""Infer one node. onnx judges it and gives element types; a rule, if there is one, gives sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

from ort_convert.errors import InvalidModelError
from ort_convert.graph.elements import INT32, INT64
from ort_convert.graph.model import MAX_RANK, Operation, Tensor
from ort_convert.graph.value_types import Dimension, Shape, TensorType, ValueType, shape_of
from ort_convert.onnx_format.numbers import pack_ints
from ort_convert.operators.catalogue import Schema
from ort_convert.operators.inference import READS_CONSTANTS, Types, infer_outputs
from ort_convert.operators.shapes import arithmetic, layout, runtime_operators, windows
from ort_convert.operators.shapes.integers import RULES as INTEGER_RULES
from ort_convert.operators.shapes.known import INTEGER_CODES, MAX_INTEGERS, Integers, Known
from ort_convert.operators.shapes.site import NOT_KNOWN, Site, fixed
from ort_convert.operators.shapes.sizes import MisfitError, Sizes
from ort_convert.operators.shapes.symbols import erased

RULES = arithmetic.RULES | layout.RULES | windows.RULES | runtime_operators.RULES
JUDGED_BY_RULE = {*arithmetic.ELEMENTWISE, "Transpose"}  # onnx only tells their element types.
READS_INTEGERS = {*READS_CONSTANTS, *INTEGER_RULES, "ExpandDims", "GroupQueryAttention"}

Constants = Sequence[Tensor | None]
Contents = Sequence[Integers | None]


class Inferred(NamedTuple):
    """One entry per output: None where it is omitted or not known."""

    types: Types
    integers: Contents


def contents(
    known: Known, operation: Operation, names: Sequence[str]
) -> tuple[Constants, Contents]:
    """What inference reads of a node's inputs. No more, so that equal nodes share their result."""
    if operation.op_type not in READS_INTEGERS:
        return (), ()
    constants = tuple(map(known.small, names)) if operation.op_type in READS_CONSTANTS else ()
    return constants, tuple(map(known.integers, names))


def has_gaps(types: Types) -> bool:
    return any(None in (shape_of(found) or ()) for found in types)


class NodeInference:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.uses_rules = True  # Without them, only what onnx finds is known.
        self._verdicts: dict[tuple[object, ...], Types] = {}
        self._caches: list[dict[Any, Any]] = []

    def new_cache(self) -> dict[Any, Any]:
        """For results of `derive`. It is emptied when they may rest on what no longer holds."""
        self._caches.append({})
        return self._caches[-1]

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """For nodes that may not run: what they prove about sizes is forgotten afterwards."""
        kept = len(self.sizes.learnt)
        try:
            yield
        finally:
            if len(self.sizes.learnt) > kept:
                self.sizes.forget(kept)
                self._empty_caches()

    def give_up_rules(self) -> None:
        self.uses_rules = False
        self.sizes.forget(0)
        self._empty_caches()

    def _empty_caches(self) -> None:
        for cache in self._caches:
            cache.clear()

    def named(self, value_type: ValueType) -> ValueType:
        """With a new symbol for each size that is not known."""
        if not isinstance(value_type, TensorType) or None not in (value_type.shape or ()):
            return value_type
        sizes = [self.sizes.fresh() if size is None else size for size in value_type.shape or ()]
        return TensorType(value_type.element, tuple(sizes))

    def derive(
        self,
        schema: Schema,
        operation: Operation,
        inputs: Types,
        constants: Constants,
        integers: Contents,
        outputs: Sequence[str],
    ) -> Inferred:
        """Sizes that depend on data stay None, so that the result holds for every equal node."""
        label = operation.label
        unknown = (None,) * len(outputs)
        rule = RULES.get(label) if self.uses_rules else None
        site = Site(self.sizes, operation, inputs, constants, integers, len(outputs))
        try:
            found = rule(site) if rule else None
        except MisfitError as misfit:
            raise InvalidModelError(
                f"{label} does not fit its inputs: {misfit}. Fix the node, or export it again."
            ) from None
        except NOT_KNOWN:
            found = None
        if found is None:
            if self.uses_rules and operation.op_type in READS_CONSTANTS:
                constants = list(map(_as_constant, inputs, constants, integers))
            types = self._ask_onnx(schema, operation, inputs, constants, outputs)
        else:
            # Without symbols, far more nodes look the same to onnx, which is slow.
            simplify = _without_shape if label in JUDGED_BY_RULE else erased
            plain = [given and simplify(given) for given in inputs]
            verdict = self._ask_onnx(schema, operation, plain, constants, outputs)
            shapes = found if isinstance(found, list) else [found]
            types = list(map(_merged, verdict, [*shapes, *unknown]))
        first = types[0] if types else None
        is_followed = self.uses_rules and label in INTEGER_RULES
        if is_followed and isinstance(first, TensorType) and first.element in INTEGER_CODES:
            return Inferred(types, (_follow(site, first), *unknown[1:]))
        return Inferred(types, unknown)

    def _ask_onnx(
        self,
        schema: Schema,
        operation: Operation,
        inputs: Types,
        constants: Constants,
        outputs: Sequence[str],
    ) -> Types:
        key = (operation, tuple(map(bool, outputs)), *inputs, *constants)
        types = self._verdicts.get(key)
        if types is None:
            found = infer_outputs(schema, operation, inputs, constants, outputs)
            # The items of a sequence differ in size, so no symbol stands for them all.
            types = [t if t is None or isinstance(t, TensorType) else erased(t) for t in found]
            self._verdicts[key] = types
        return types


def _without_shape(value_type: ValueType) -> ValueType:
    return TensorType(value_type.element) if isinstance(value_type, TensorType) else value_type


def _as_constant(
    found: ValueType | None, constant: Tensor | None, values: Integers | None
) -> Tensor | None:
    if constant is None and values and isinstance(found, TensorType) and found.element == INT64:
        with suppress(LookupError):
            return Tensor("", INT64, tuple(fixed(found.shape or ())), pack_ints(fixed(values)))
    return constant


def _merged(verdict: ValueType | None, shape: Shape) -> ValueType | None:
    if shape is None or not isinstance(verdict, TensorType) or len(shape) > MAX_RANK:
        return verdict
    judged = (None,) * len(shape) if verdict.shape is None else verdict.shape
    if len(judged) != len(shape):
        return TensorType(verdict.element)  # The standard and the kernel disagree.
    return TensorType(verdict.element, tuple(map(_merged_size, judged, shape)))


def _merged_size(judged: Dimension, derived: Dimension) -> Dimension:
    if not isinstance(derived, int):
        return derived if judged is None else judged
    # Where the standard and the kernel disagree, neither is claimed.
    return derived if judged in (None, derived) and 0 <= derived < 2**63 else None


def _fits(sizes: Sizes, value: Dimension, element: int) -> bool:
    if isinstance(value, str):
        return element != INT32 or sizes.fits_32_bits(value)
    limit = 2**31 if element == INT32 else 2**63
    return value is not None and -limit <= value < limit


def _follow(site: Site, output: TensorType) -> Integers | None:
    if output.shape is None:
        return None
    try:
        shape = fixed(output.shape)
        if prod(shape) > MAX_INTEGERS:
            return None
        values = tuple(INTEGER_RULES[site.operation.op_type](site, shape))
    except NOT_KNOWN:
        return None
    values = tuple([v if _fits(site.sizes, v, output.element) else None for v in values])
    is_empty = bool(values) and values.count(None) == len(values)
    return None if is_empty or len(values) != prod(shape) else values
