"""See a convolution or a product as matrices, one for each group, that multiply rows of inputs."""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.observing import Seen
from ort_convert.passes.optimizing.matching import input_at, ints
from ort_convert.passes.optimizing.weights import array_of
from ort_convert.passes.rewriting.editor import Editor


class Layer:
    def __init__(self, graph: Editor, node: Node) -> None:
        tensor, get = graph.constant(node.inputs[1]), node.operation.get
        assert tensor
        self.node, self.tensor, self.bias = node, tensor, graph.constant(input_at(node, 2))
        self.is_by_column = node.operation.label != "Conv" and not get("transB")
        self.outputs, self.depth, *self.taps = tensor.dims[:: -1 if self.is_by_column else 1]
        self.groups: int = get("group", 1)
        self.columns = self.depth * prod(self.taps)
        self.is_depthwise = self.depth == 1 and self.groups == self.outputs > 1

    def matrices(self) -> Array:
        """The weights, by group, output and column."""
        weights = array_of(self.tensor).astype(np.float32)
        weights = weights.T if self.is_by_column else weights
        return weights.reshape(self.groups, -1, self.columns)

    def stored(self, matrices: Array, element: int = FLOAT) -> Tensor:
        weights = matrices[0].T if self.is_by_column else matrices
        return Tensor("", element, self.tensor.dims, weights.tobytes())

    def by_column(self, per_channel: Array) -> Array:
        """Spread a number for each input channel over the matrices' columns."""
        return per_channel.reshape(self.groups, 1, -1).repeat(prod(self.taps), 2)

    def leverage(self, result: Seen) -> Array:
        """How much noise in each input channel disturbs the result, beside its own spread."""
        spread = result.variance + 0.1 * np.median(result.variance) + 1e-30
        squares = np.square(self.matrices()) / spread.reshape(self.groups, -1, 1)
        return np.asarray(squares.sum(1).reshape(-1, prod(self.taps)).sum(1) / self.outputs)

    def rows(self, x: Array, most: int, seed: int) -> Array:
        """By group, the columns' inputs at no more than so many places."""
        windows = self._windows(x) if self.taps else x.reshape(-1, self.depth)
        places = windows.shape[: len(self.taps) + 1]
        picked = np.sort(np.random.default_rng(seed).permutation(prod(places))[:most])
        rows = windows[np.unravel_index(picked, places)]
        return np.asarray(rows.reshape(len(picked), self.groups, self.columns).swapaxes(0, 1))

    def _windows(self, x: Array) -> Array:
        ones = (1,) * len(self.taps)
        strides, gaps = (ints(self.node, name) or ones for name in ("strides", "dilations"))
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, gaps, strict=True)]
        pads = list(self._pads(x.shape[2:], spans, strides))
        padded = np.pad(x, [(0, 0), (0, 0), *pads]) if np.any(pads) else x
        windows = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
        steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *gaps))
        return np.moveaxis(windows[steps], 1, x.ndim - 1)

    def _pads(
        self, sizes: tuple[int, ...], spans: list[int], strides: tuple[int, ...]
    ) -> Iterator[tuple[int, int]]:
        mode, given = self.node.operation.get("auto_pad"), ints(self.node, "pads")
        for axis, (size, span, stride) in enumerate(zip(sizes, spans, strides, strict=True)):
            total = max(0, (size - 1) // stride * stride + span - size) * mode.startswith("SAME")
            first = (total + (mode == "SAME_LOWER")) // 2
            yield (given[axis], given[axis + len(sizes)]) if any(given) else (first, total - first)
