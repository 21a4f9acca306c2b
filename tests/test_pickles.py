"""Results, errors and verbs cross between processes, and load from an earlier release's pickles."""

import base64
import pickle
import zlib
from dataclasses import asdict

import ort_convert
from ort_convert import ConvertError, InvalidModelError, UnsupportedModelError
from ort_convert.inspecting.summary import Opset, Subgraph, Summary, TensorSize, Value
from ort_convert.results import (
    Difference,
    OutputComparison,
    Problem,
    Report,
    RequiredOperators,
    Validation,
    Verification,
)

difference = Difference("graph.name", "differs", 3, 0.5)
summary = Summary(
    byte_count=9,
    opset_import=(Opset("", 17),),
    graph_inputs=(Value("x", "tensor(float)", (2, "n")),),
    largest_tensors=(TensorSize("w", "float", (2,), 8),),
    subgraphs=(Subgraph("owner", 1, 2),),
)
RESULTS = [
    Report(source="m.onnx", destination="m.ort", exact=True, warnings=("careful",)),
    Verification(True, False, (difference,), (OutputComparison("y", True, 0.0),), ("note",)),
    Validation(False, (Problem("graph.node[0]", "wrong"),), (), None),
    RequiredOperators("ai.onnx;13;Neg", ("operator",)),
    summary,
]
ERRORS = [
    kind("cause", "place") for kind in (ConvertError, InvalidModelError, UnsupportedModelError)
]
VERB_NAMES = """
convert_all diff dumps inspect load loads required_operators
to_onnx to_ort validate verify weights
"""
VERBS = [getattr(ort_convert, name) for name in VERB_NAMES.split()]

# `(RESULTS, ERRORS, VERBS)` as commit ae67234 pickles them, compressed. Never make it again.
RELEASED = """
eNqNVd1qJEUUnsT5y2QymclGWMVbYQMyqMt6swGRVRYZnCyJBkGWpqa7erqwu6qtqp7JLAh64bqBuksJgs8gCL6Q7+ALeE5V
T3dnNxfOXHTVqfPzne+cOvVT+7d/ey33e24fmCMhdRAKvqJSTyXNYWtN99wvbuzJz/ZH0OoqUciQwkk2FZxfWbMfUaUZJ5oJ
bk0HxGg49HrBYqOpsrOWGYpC54WuBR16RUJtX5lRLGRGdACBFfqYm5FI0WkgC65ZRkHSXxPJGV8qa3ohkTQuUvsLgFAJ+fjR
J6DQoVIKaefFwhw3E4kZj7zd8JJKFrPQA60S2hXfA4Y9FlGIFZLUXkNGLI6ppDwEpMmxGXxe7Wu7dk50Ys1gKUmeTDkBmI6K
ULLcU9HzbiD0kV8BjoCmNINIwMBb5iAlcol5euxPP/3HV6NYQGo9z5cDMD5z6yciy4lkqgm/7SPvbMACSAwTgPwqef9pq9Xw
1eECSQdl+AJvxQKzuiQpi26zkbxzbfq5FAtA6SL3nvlNHbCTpwTrf1AmLiL63YfPMTpViizhpLOWgi8tRk4OT5IR1uResybw
jRmWZHJOfyiYpNFZTiXRAriqG81rWTMizHXa448ePp7TJUZiSgGX1vRFaedyMu81gxBO0o1iaqqKLCMS+bkoV1WMATYjWECb
2dme6fpGxHYDnhUNoDWuzQT40CLwkrLLzP7t7YDJRvsegEVUhFQGrjhzM64EtVI3EhlhTj0DDtPG0dgLIhEGSmPXgGwockV1
wDJ3HZOZ6ZyhoK7ct6YFKW6dzCau8MfeU0Y1gUqTAHDkCtTNPS0hODYk47HYUtAyh3HBQ2wJVct8i29zGUmyDrDqtcK4VLgl
nIB7zaDFXkDalfS+8sTdeThekbSgryGaeOeM4/CopEdeWs6USvwuvdJUQuXvDjASeaA3eYnSETFsuFeO10sEUfP6gdmBIddG
M2h6TbkS8kGcCqJPoNVh/oB8tmt2uH3pWr68GMH2+p6Y4ZqyZbKdfBBzVKGshuG+N6r2Y1XkuR8VtfBwOy88Cgd38LVbX0Ci
tzCvbXJlOg6nTV7MduEuPpv13Z08mJs9YGbJ0TtUdE8VCxfeOexflLvGlRdrTqVNbkwnojlMvdmOGTSrvev84kWnb7wk7org
+H3iBV+4K3MD3IWkUNQmpy/tuUP9B/xPk1MYTr+byZd8hePpK+zfrQme36X89jcc6YKo9H8YOIiTJsQFzk2Y3uU+IGmKAO83
dVbNx8O0caCjzutzDb+QWlRkuXrjHB68jHFoox7jKqch3t7kL9OGIkV+2cElGiafmSNZDsdANKYjKPVgGrmn1+26uHMvdPK3
6a/8TMdeSP40XYd64896vg3RCf3VTv8DXGQ8Fw==
"""


def assert_loads_alike(data):
    results, errors, verbs = pickle.loads(data)
    assert results == RESULTS
    assert list(map(asdict, results)) == list(map(asdict, RESULTS))
    assert [(type(e), vars(e), str(e)) for e in errors] == [
        (type(e), vars(e), str(e)) for e in ERRORS
    ]
    assert verbs == VERBS


def test_pickles_of_the_release_load():
    assert_loads_alike(zlib.decompress(base64.b64decode(RELEASED)))


def test_fields_added_since_read_as_their_defaults():
    (_, verification, _, required, _), _, _ = pickle.loads(
        zlib.decompress(base64.b64decode(RELEASED))
    )
    (output,) = verification.outputs
    assert (verification.input_sets, required.warnings) == ((), ())
    assert (output.allowed_error, output.input_set) == (None, "")


def test_new_pickles_round_trip():
    assert_loads_alike(pickle.dumps((RESULTS, ERRORS, VERBS)))


def test_an_old_report_has_no_optimizations():
    (report, *_), _, _ = pickle.loads(zlib.decompress(base64.b64decode(RELEASED)))
    assert (report.optimizations, report.supplement_bytes, report.nodes_after) == ({}, 0, 0)
    assert hash(report) == hash(RESULTS[0])
