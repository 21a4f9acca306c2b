"""Sessions whose random operators draw the same numbers in every run, and in every model."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ort_convert.graph.model import Attribute, Kind, Model, Node
from ort_convert.graph.walk import all_nodes
from ort_convert.running.dataflow import draws_random
from ort_convert.running.session import Session, Values, loadable

SEEDS = 1 << 24  # Most operators take their seed as a float32, which is exact up to here.


def random_nodes(model: Model) -> list[Node]:
    return [n for n in all_nodes(model.graph) if draws_random(n) and not n.operation.domain]


def repeatable(model: Model, name: str = "the model", **options: Any) -> Session:
    """A session in which a random node without a seed gets one from the name of its output."""
    originals = {node: node.operation for node in random_nodes(model)}
    if not originals:
        return Session(model, name, **options)
    try:  # The nodes are only borrowed, since a copy of a wired model would lose its saved fusions.
        for node, operation in originals.items():
            number = zlib.crc32(ascii(node.outputs[0]).encode()) % SEEDS
            kind = Kind.INT if operation.op_type == "Dropout" else Kind.FLOAT
            seed = [Attribute("seed", kind, number)] * (operation.get("seed") is None)
            node.operation = operation.with_attributes([*operation.attributes, *seed])
        return _Restarting(loadable(model)[0], name, **options)
    finally:
        for node, operation in originals.items():
            node.operation = operation


class _Restarting(Session):
    """The runtime cannot rewind a generator, so each run loads the model anew."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._load = partial(Session, *arguments, **options)
        super().__init__(*arguments, **options)
        del self.native  # This first load only shows that the model loads.

    def run(self, feeds: Values, must_stop: Callable[[], bool] = lambda: False) -> Values:
        return self._load().run(feeds, must_stop)
