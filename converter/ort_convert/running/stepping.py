"""Run a model a few nodes at a time, on all samples. The values wait in temporary files."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ort_convert.graph.model import Graph, Model, Node, Tensor
from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import names_read
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.samples import Sample

OPERAND = "ort_convert/operand/"
Change = Callable[[Any], Any]


@contextmanager
def stepping(model: Model, samples: Sequence[Sample], library: StrPath | None) -> Iterator["Steps"]:
    with TemporaryDirectory(prefix="ort-convert-") as folder:
        yield Steps(model, samples, library, Path(folder))


class Steps:
    """Each node runs once. A value is kept until its last reader has run, so ask in their order."""

    def __init__(
        self, model: Model, samples: Sequence[Sample], library: StrPath | None, folder: Path
    ) -> None:
        self._model, self._library, self._count = model, library, len(samples)
        self._new_files = (folder / str(number) for number in count())
        self._files: dict[str, Path] = {}
        self._pending = {node: place for place, node in enumerate(model.graph.nodes)}
        self._producers = {name: node for node in self._pending for name in node.outputs if name}
        self._readers = Counter(name for node in self._pending for name in names_read(node))
        self._readers.update(model.graph.outputs)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializers}
        for sample in samples:
            feeds = sample.read()
            self._store({x: feeds[x] for x in feeds if x not in self._constants})

    def values(self, name: str) -> Iterator[Any]:
        """The value in each sample. The nodes before it run first."""
        self._run_before([name])
        return self._load(name)

    def run(
        self,
        nodes: Sequence[Node],
        operands: Sequence[Tensor] = (),
        before: Mapping[str, Change] = {},
        after: Mapping[str, Change] = {},
    ) -> None:
        """Run the nodes, and change the values that they read and make.

        The operands replace the first node's inputs, from the second on.
        """
        made = [name for node in nodes for name in node.outputs if name]
        read = [name for node in nodes for name in names_read(node) if name]
        self._run_before([name for name in read if name not in made])
        self._readers.subtract(read)
        for node in nodes:
            del self._pending[node]
        inputs = [name for name in dict.fromkeys(read) if name in self._files]
        if outputs := [name for name in made if self._readers[name]]:
            part = self._part(nodes, inputs, outputs, operands)
            for _, *values in zip(range(self._count), *map(self._load, inputs), strict=True):
                feeds = _changed(dict(zip(inputs, values, strict=True)), before)
                self._store(_changed(part.run(feeds, ()), after))
        for name in inputs:
            if not self._readers[name]:
                self._files.pop(name).unlink()

    def _run_before(self, names: list[str]) -> None:
        needed: set[Node] = set()
        while names:
            node = self._producers.get(names.pop())
            if node and node in self._pending and node not in needed:
                needed.add(node)
                names += names_read(node)
        if needed:
            self.run(sorted(needed, key=self._pending.__getitem__))

    def _part(
        self,
        nodes: Sequence[Node],
        inputs: list[str],
        outputs: list[str],
        operands: Sequence[Tensor],
    ) -> InnerValues:
        whole, (first, *others) = self._model.graph, nodes
        known = {f"{OPERAND}{number}": tensor for number, tensor in enumerate(operands)}
        names = [*first.inputs[:1], *known, *first.inputs[1 + len(known) :]]
        nodes = [Node(first.operation, names, first.outputs), *others]
        known |= {
            x: self._constants[x] for n in nodes for x in names_read(n) if x in self._constants
        }
        types = {name: whole.types[name] for name in (*inputs, *outputs)}
        types |= {x: t._replace(shape=None) for x, t in types.items() if isinstance(t, TensorType)}
        tensors = [tensor._replace(name=name) for name, tensor in known.items()]
        graph = Graph(nodes, inputs, outputs, types, tensors, whole.sparse_initializers)
        return InnerValues(self._model.with_graph(graph, self._model.opsets), library=self._library)

    def _store(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._files:
                self._files[name] = next(self._new_files)
            with self._files[name].open("ab") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def _load(self, name: str) -> Iterator[Any]:
        with self._files[name].open("rb") as file:
            for _ in range(self._count):
                yield pickle.load(file)


def _changed(values: dict[str, Any], changes: Mapping[str, Change]) -> dict[str, Any]:
    return {name: changes[name](x) if name in changes else x for name, x in values.items()}
