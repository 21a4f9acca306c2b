"""ARM runs a float16 source in kernels that round where the file does not."""

import numpy as np
import pytest

import ort_convert
from ort_convert.examining.verifying import parts
from ort_convert.running.session import Session
from tests.examining.verifying.support import unary, verdict
from tests.support import floats, save


@pytest.mark.parametrize(
    ("is_on_arm", "loss", "expected"),
    [(True, 0.005, "same"), (True, 0.1, "unjudged"), (False, 0.005, "different")],
)
def test_the_rounding_of_the_source_is_no_fault_of_the_file(monkeypatch, is_on_arm, loss, expected):
    body = "h = Cast<to = 10>(x) m = MatMul(h, w) y = Cast<to = 1>(m)"
    source = save(unary(body, w=floats(6, 6).astype(np.float16)))
    load, run, rounding = Session.__init__, Session.run, set()

    def noting_the_source(session, model, *arguments, **options):
        load(session, model, *arguments, **options)
        rounding.update([session] * (str(model) == str(source)))

    def lossy(session, *arguments):
        factor = np.float32(1 + loss * (session in rounding))
        return {
            name: value * factor if name == "y" else value
            for name, value in run(session, *arguments).items()
        }

    monkeypatch.setattr(parts, "IS_ON_ARM", is_on_arm)
    monkeypatch.setattr(Session, "__init__", noting_the_source)
    monkeypatch.setattr(Session, "run", lossy)
    assert (
        verdict(ort_convert.verify(source, inputs={"x": floats(4, 6)}, optimize=None)) == expected
    )
