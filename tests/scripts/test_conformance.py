"""The exit status of the conformance table."""

import pytest

from scripts.check import conformance
from scripts.common.cases import Case
from tests.support import floats, model


@pytest.mark.parametrize(("is_valid", "status"), [(True, 0), (False, 1)])
def test_an_invalid_lifted_model_fails_the_run(monkeypatch, capsys, is_valid, status):
    case = Case(
        "negation", model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), {"x": floats(2)}
    )
    monkeypatch.setattr(conformance, "operator_cases", lambda: [case])
    if not is_valid:
        monkeypatch.setattr(conformance, "is_valid", lambda _: False)
    assert conformance.main() == status
    assert (conformance.INVALID in capsys.readouterr().err) != is_valid
