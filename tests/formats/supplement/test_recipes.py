"""A weight that the optimiser has replaced comes back from a recipe, not from a copy."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ort_convert
from ort_convert import InvalidModelError
from ort_convert.formats.supplement import planning
from ort_convert.formats.supplement.footer import read_footer
from ort_convert.formats.supplement.recipes import Part, Rebuilt, allowed_work, load_recipe
from ort_convert.formats.supplement.residuals import BLOCK, corrected, residual
from ort_convert.formats.supplement.restore import Supplement
from ort_convert.formats.supplement.steps import applied
from ort_convert.graph.elements import FLOAT, FLOAT16, INT8
from ort_convert.graph.streams.origins import Action, Step
from ort_convert.graph.streams.payloads import Computed, checksum, joined, read_all
from ort_convert.graph.streams.source import open_source
from tests.formats.supplement.cases import CASES, PRODUCT, normalized_conv
from tests.support import floats, model, save


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_supplement_holds_no_copy(name, is_external):
    source = CASES[name]()
    largest = max(len(tensor.raw_data) for tensor in source.graph.initializer)
    save(source, "in/m.onnx", save_as_external_data=is_external, location="data")
    report = ort_convert.to_ort("in/m.onnx", "m.ort")
    assert report.supplement_bytes < 0.16 * largest
    ort_convert.to_onnx("m.ort", "m.onnx")
    for path in Path("in").iterdir():
        assert Path(path.name).read_bytes() == path.read_bytes()
    assert ort_convert.load("m.ort") == onnx.load("in/m.onnx")


def test_a_folded_weight_costs_under_a_bit_an_element(monkeypatch):
    source = normalized_conv(1024)
    data = ort_convert.dumps(source)
    spare = ort_convert.inspect(data).supplement_bytes - (4 * 4 + 8) * 1024
    assert spare < 1024 * 32 * 9 / 8
    monkeypatch.setattr(planning, "MOST_KEPT", 100)
    assert ort_convert.dumps(source) == data


def test_where_no_recipe_pays_the_copy_stays():
    source = model(
        f"{PRODUCT} {{ p = Mul(w, s) y = MatMul(x, p) }}", w=floats(64, 96), s=np.zeros(96, "f4")
    )
    data = ort_convert.dumps(source)
    assert floats(64, 96).tobytes() in data
    assert ort_convert.loads(data) == source


def test_the_part_that_a_slice_drops_is_kept():
    text = f"{PRODUCT} {{ a = Slice(w, start, end) y = MatMul(x, a) }}"
    source = model(text, w=floats(80, 96), start=np.int64([6]), end=np.int64([70]))
    data = ort_convert.dumps(source)
    assert len(data) < 1.1 * source.ByteSize()
    assert ort_convert.loads(data) == source


@given(
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 33, BLOCK + 5]),
    st.dictionaries(st.integers(0, 2**20), st.integers(-5, 5) | st.integers(-128, 127)),
)
def test_any_residual_corrects(width, count, errors):
    close = np.random.default_rng(count).integers(0, 256, count * width, np.uint8)
    exact = close.view(f"<i{width}").copy()
    np.add.at(exact, np.int64(list(errors)) % count, np.array([*errors.values()], exact.dtype))
    stored = b"".join(residual(close.tobytes(), exact.tobytes(), width))
    assert b"".join(corrected(close.tobytes(), stored, width)) == exact.tobytes()


def test_no_step_gives_a_nan_whose_bits_are_the_machines():
    numbers = np.float32([np.nan, 0, np.inf, 3]).tobytes()
    scale = Step(Action.SCALE, (FLOAT, 1), np.float64([1, 0, np.inf, 2]).tobytes())
    assert read_all(applied(scale, numbers)) == np.float32([0, 0, 0, 1.5]).tobytes()
    narrow = applied(Step(Action.CAST, (FLOAT, FLOAT16)), numbers)
    assert read_all(narrow) == np.float16([0, 0, np.inf, 3]).tobytes()


@pytest.mark.parametrize(
    "step",
    [
        Step(Action.PERMUTE, (4, 2, 3, 1, 0)),
        Step(Action.PERMUTE, (4, 2, 2, 1, 1)),
        Step(Action.PERMUTE, (3, 4, 0)),
        Step(Action.SLICE, (0, 0, 0)),
        Step(Action.SLICE, (8, 4, 5)),
        Step(Action.CAST, (FLOAT, INT8)),
        Step(Action.SCALE, (FLOAT, 1), bytes(24)),
        Step(Action.SCALE, (FLOAT, 1), b""),
        Step(Action.OFFSET, (256,)),
        Step(Action.PACK, (1,)),
        Step(Action.CORRECT, (4,), b""),
        Step(Action.CORRECT, (4,), b"\1\0\0\0\xfb"),
        Step(Action.CORRECT, (4,), b"\1\0\0\0\x07"),
        Step(Action.CORRECT, (4,), b"\xff" * 4 + bytes(99)),
        Step(Action.OFFSET, (1,)),  # It fits, but gives other bytes.
    ],
    ids=repr,
)
def test_a_damaged_step_is_named(step):
    with pytest.raises(InvalidModelError, match=r"supplement is damaged: a (recipe|residual)"):
        joined([Rebuilt([Part(bytes(16), (step,))], checksum([bytes(16)]))])


def test_the_work_of_a_recipe_is_known_before_it_starts():
    large = Computed(1 << 30, lambda: pytest.fail("it was read"))
    turn = Step(Action.PERMUTE, (4, 1 << 14, 1 << 14, 1, 0))
    assert Rebuilt([Part(large, (turn,))], 0).work < allowed_work(large.length)
    assert Rebuilt([Part(large, (turn, turn))], 0).work > allowed_work(large.length)
    for steps in ((turn,) * 3, (Step(Action.UNPACK),), (Step(Action.OFFSET, (1,)),) * 25):
        with pytest.raises(InvalidModelError, match="damaged"):
            Rebuilt([Part(large, steps)], 0)
    with pytest.raises(InvalidModelError, match="ends early"):
        load_recipe(iter([0, 2**32 - 1]), None)


def test_the_golden_file_has_every_step():
    with open_source(Path(__file__).with_name("golden") / "v2/model.ort") as source:
        recipes = Supplement(source, read_footer(source)).recipes
    assert {s.action for r in recipes for part in r.parts for s in part.steps} == set(Action)
