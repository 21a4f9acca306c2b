"""Round the matrix of a product with its inputs in view, for the forms that need no ranges."""

from collections.abc import Sequence

import numpy as np

from ort_convert.graph.elements import FLOAT, UINT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.fitting import Moments, validated_correction
from ort_convert.passes.calibrating.layers import Layer
from ort_convert.passes.compressing.recipe import Choice
from ort_convert.passes.compressing.rounding import Rounded, loss_of, nibble_grid, to_bytes
from ort_convert.passes.optimizing.quantized.packing import paired
from ort_convert.passes.optimizing.weights import array_of

POWERS = (0, 0.25, 0.5)  # How far the input's large channels are moved into the weights.
LEAST_GAIN = 0.8  # Evening out costs a pass over the input, so it must save some error.
DAMPING, BATCH = 0.03, 64
LEAST_OFFSET = 0.1  # An offset costs an Add, so it must make up this share of the squared error.
HARMLESS = 0.02  # The relative error that rounding its input may add to a product.


def fit_product(
    choice: Choice, layer: Layer, rows: Sequence[tuple[Array, Array]], may_saturate: bool
) -> tuple[Choice, Array]:
    """The better choice, and the matrix that it stands for."""
    assert choice.rounded
    halves = [Moments.of(*half) for half in rows]
    whole, exact = halves[0].plus(halves[1]), layer.matrices()[0]
    losses = sum(np.square(lost).sum() for _, lost in rows)
    has_offset = np.square(whole.losses).sum() / whole.rows > LEAST_OFFSET * losses
    if has_offset:
        halves, whole = [half.centred() for half in halves], whole.centred()
    weights = exact + validated_correction(halves, whole)[0]
    inputs = np.concatenate([inputs[0, :: -(-inputs.shape[1] // 512)] for inputs, _ in rows])
    block = 2 * choice.rounded.codes.dims[2] if choice.rounded.zeros else 0
    sizes, input_error = _evening(inputs, weights, block)
    rounds_input = choice.rounds_input or input_error <= HARMLESS
    if block:
        rounded, restored = _compensated(
            weights * sizes, whole.squares[0] / sizes / sizes[:, None], block
        )
    else:
        rounded = to_bytes(_tensor(weights * sizes), limits_pairs=may_saturate and rounds_input)
        assert rounded.scales
        codes = array_of(rounded.codes)
        restored = codes * array_of(rounded.scales)[:, None]
        rounded = rounded._replace(codes=_tensor(codes, rounded.codes.element))
    return choice._replace(
        rounded=rounded._replace(loss=loss_of([(exact, restored / sizes)])),
        rounds_input=rounds_input,
        evening=None if (sizes == 1).all() else _tensor(1 / sizes),
        offset=_tensor(whole.offset(exact - restored / sizes)) if has_offset else None,
        is_fitted=True,
    ), (restored / sizes)[None]


def _tensor(array: Array, element: int = FLOAT) -> Tensor:
    return Tensor("", element, array.shape, array.tobytes())


def _evening(inputs: Array, weights: Array, block: int) -> tuple[Array, float]:
    """What to divide each input channel by, and the error that rounding the input then adds."""
    squares = np.square(inputs).mean(0) + 1e-30
    spread = np.sqrt(np.maximum(squares / np.median(squares), 1))
    signal = np.square(inputs @ weights.T).sum(1).mean() + 1e-30

    def noise(matrix: Array, levels: float) -> Array:
        """Each column's squared rounding error, where a row or a block has one step."""
        starts = np.arange(0, matrix.shape[1], block or matrix.shape[1])
        steps = np.maximum.reduceat(abs(matrix), starts, 1) / levels
        return np.repeat(np.square(steps).sum(0) / 12, np.diff(starts, append=matrix.shape[1]))

    def errors(sizes: Array) -> tuple[float, float]:
        of_input = noise(inputs / sizes, 127) @ np.square(weights * sizes).sum(0) / len(inputs)
        return of_input, noise(weights * sizes, 7.5 if block else 100) @ (squares / sizes**2)

    power = min(POWERS, key=lambda p: sum(errors(spread**p)) * (1 if p else LEAST_GAIN))
    sizes = np.asarray(spread**power, np.float32)
    return sizes, float(np.sqrt(errors(sizes)[0] / signal))


def _compensated(weights: Array, squares: Array, block: int) -> tuple[Rounded, Array]:
    """Round a column at a time, the weightiest first. The others make up for each error."""
    steps, zeros = (part[..., 0] for part in nibble_grid(weights, block))
    order = np.argsort(np.diag(squares), kind="stable")
    squares = squares[np.ix_(order, order)].astype(np.float64)
    squares += (DAMPING * np.diag(squares).mean() + 1e-30) * np.eye(len(order))
    factor = np.linalg.cholesky(squares)
    passing, order = (factor / np.diag(factor))[::-1, ::-1].astype(np.float32), order[::-1]
    errors, codes = weights.T[order], np.repeat(zeros.T, block, 0)
    for start in range(0, len(order), BATCH):
        owed = passing[:start, start : start + BATCH].T @ errors[:start]
        for at, column in enumerate(order[start : start + BATCH], start):
            wanted = errors[at] + owed[at - start] + passing[start:at, at] @ errors[start:at]
            step, zero = steps[:, column // block], zeros[:, column // block]
            codes[column] = np.clip(np.rint(wanted / step) + zero, 0, 15)
            errors[at] -= (codes[column] - zero) * step
    blocks = codes.T.reshape(*steps.shape, block)
    restored = ((blocks - zeros[..., None]) * steps[..., None]).reshape(len(weights), -1)
    packed = _tensor(paired(blocks).astype(np.uint8), UINT8)
    rounded = Rounded(packed, loss_of([]), _tensor(steps), _tensor(zeros.astype(np.uint8), UINT8))
    return rounded, restored[:, : weights.shape[1]]
