"""What the tests of `verify --run` share."""

import ort_convert
from tests.support import model, save


def against(source, other, **options):
    """Verify the plain conversion of another model against the source."""
    ort_convert.to_ort(save(other, "other.onnx"), "other.ort", supplement=False, optimize=None)
    return ort_convert.verify(save(source), "other.ort", run=True, **options)


def unary(body, kind="float[N, 6]", result="float[?, ?]", **weights):
    return model(f"g ({kind} x) => ({result} y) {{ {body} }}", **weights)


def verdict(result):
    return "same" if result.ok else "unjudged" if result.unjudged else "different"


def assert_tells_apart(build, right, wrong, **options):
    """The model's own conversion passes, and that of a faulty twin does not. Return the pass."""
    assert verdict(against(build(right), build(wrong), **options)) == "different"
    result = ort_convert.verify(save(build(right)), run=True, optimize="cpu", **options)
    assert verdict(result) == "same"
    return result
