"""Hold what inference claims about a model against runs of it."""

import numpy as np
import onnx

from ort_convert.errors import raise_error
from ort_convert.formats.onnx.read_model import ModelReader
from ort_convert.graph.streams.source import Source
from ort_convert.graph.value_types import shape_of
from ort_convert.passes.lowering.plans import NodePlanner
from ort_convert.passes.lowering.resolve import resolve_graph
from ort_convert.target.target import Target
from tests.support import session


class Claims:
    def __init__(self, proto):
        self.proto = proto
        source = ModelReader(Source.of_bytes(proto.SerializeToString())).model()
        planner = NodePlanner(source, Target())
        self.graph = resolve_graph(source.graph, planner, raise_error, is_sized=False)
        self.shapes = planner.shapes

    def __getitem__(self, name):
        return shape_of(self.graph.inner_types.get(name) or self.graph.types[name])

    def exposing_session(self):
        exposed = onnx.ModelProto.FromString(self.proto.SerializeToString())
        made = [name for node in exposed.graph.node for name in node.output if name]
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
        return session(exposed)

    def assert_hold_for(self, values):
        meanings = {}
        for name, array in values.items():
            pairs = []
            if self[name] is not None:
                assert len(self[name]) == array.ndim, name
                pairs += zip(self[name], array.shape, strict=True)
            if name in self.graph.integers:
                pairs += zip(self.graph.integers[name], array.ravel().tolist(), strict=True)
            for claim, actual in pairs:
                if isinstance(claim, str):
                    assert self.shapes.sizes.lowest(claim) <= actual, name
                    claim = meanings.setdefault(claim, actual)
                assert claim in (None, actual), f"{name} is {self[name]}, but ran as {array.shape}"

    def assert_hold(self, **feeds):
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        self.assert_hold_for(all_values(self.exposing_session(), feeds))


def all_values(exposing, feeds):
    names = [output.name for output in exposing.get_outputs()]
    values = dict(zip(names, exposing.run(None, feeds), strict=True))
    return feeds | {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
