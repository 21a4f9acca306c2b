"""All of a user's samples are read, in any form whose meaning is clear."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert import ConvertError
from ort_convert.running.samples import Samples
from tests.examining.verifying.support import against, unary
from tests.support import floats, model, posix, save, tables

TEXT = """g (float[N, 3] x, int64[N, T] ids) => (float[N, 3] y, int64[N, T] z) {{
    y = {}(x) z = Neg(ids) }}"""
X, IDS = floats(1, 3), np.int64([[4, 5]])


def write(path, **arrays):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return path


def compared(inputs):
    return against(model(TEXT.format("Relu")), model(TEXT.format("Abs")), inputs=inputs)


@pytest.mark.parametrize("name", ["b.NPZ", "b.Npz", "deep/er/b.npz", "c.npz/b.npz"])
def test_no_sample_is_skipped(name):
    write("data/a.npz", x=abs(X), ids=IDS)
    assert compared("data").ok
    write(f"data/{name}", x=-abs(X), ids=IDS)
    result = compared("data")
    assert (result.ok, result.input_sets) == (False, ("a.npz", name))
    assert result.outputs[0].worst_sample == name


def test_test_sets_are_found_at_any_depth_and_other_files_are_named():
    Path("data/run/first").mkdir(parents=True)
    for name, array in (("input_0", X), ("input_1", IDS), ("output_0", X)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"data/run/first/{name}.pb")
    for name in ("photo.jpg", ".DS_Store", "._a.npz"):
        Path("data/run", name).write_bytes(b"?")
    result = compared("data")
    assert result.input_sets == ("run/first",)
    assert 'These files are no samples, and were not read: "run/photo.jpg".' in result.notes


@posix("symbolic links")
def test_a_linked_folder_is_read_once():
    write("elsewhere/a.npz", x=X, ids=IDS)
    Path("data").mkdir()
    Path("data/more").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../data")
    assert compared("data").input_sets == ("more/a.npz",)


CLEAR = {
    "float64": ({"x": X.astype(float)}, "from float64 to float32"),
    "int32": ({"ids": IDS.astype(np.int32)}, "from int32 to int64"),
    "whole floats": ({"ids": IDS.astype(float)}, "from float64 to int64"),
    "no batch": ({"x": X[0], "ids": IDS[0]}, '"ids" was given its batch axis'),
    "label": ({"label": np.int64(3)}, 'no input "label"'),
    "pickled extra": ({"about": np.array({"a": 1})}, 'no input "about"'),
}


@pytest.mark.parametrize("form", ["mapping", "file", "folder"])
@pytest.mark.parametrize(("changed", "note"), CLEAR.values(), ids=CLEAR)
def test_a_clear_meaning_is_taken(changed, note, form):
    arrays = {"x": X, "ids": IDS} | changed
    path = write("data/a.npz", **arrays)
    result = compared({"mapping": arrays, "file": path, "folder": "data"}[form])
    assert result.outputs[0].largest_error == pytest.approx(-X.min())
    assert result.outputs[1].matches and any(note in each for each in result.notes)


UNCLEAR = {
    "fractions": ({"ids": IDS / 2}, r'input "ids" is .*int64.* holds 2\.5'),
    "overflow": ({"x": X.astype(float) * 1e60}, r'input "x" .* holds .*e\+'),
    "wrapping": ({"ids": np.uint64([[2**63]])}, f'input "ids" .* holds {2**63}'),
    "pixels": ({"x": np.uint8([[0, 9, 255]])}, 'input "x" .* Scale them'),
    "text": ({"x": np.array([["a", "b", "c"]])}, 'input "x" .* no numbers'),
    "width": ({"x": floats(4)}, r'input "x" is tensor\(float\)\[N, 3\], .* shape \[4\]'),
    "rank": ({"ids": IDS[None]}, r'input "ids" .* shape \[1, 1, 2\]'),
    "slip": ({"ids": None, "idz": IDS}, 'the model has no input "idz", .* given for "ids"'),
}


@pytest.mark.parametrize("inputs", ["data", "data/b.npz"])
@pytest.mark.parametrize(("changed", "cause"), UNCLEAR.values(), ids=UNCLEAR)
def test_otherwise_the_file_the_input_and_the_cause_are_named(changed, cause, inputs):
    arrays = {"x": X, "ids": IDS}
    write("data/a.npz", **arrays)
    write("data/b.npz", **{k: v for k, v in (arrays | changed).items() if v is not None})
    with pytest.raises(ConvertError, match=rf"b\.npz: {cause}"):
        compared(inputs)


def test_the_batch_axis_goes_where_the_model_names_it():
    source = save(unary("y = Neg(x)", "float[steps, batch_size, 3]", "float[?, ?, ?]"))
    result = ort_convert.profile(source, inputs={"x": floats(5, 3)}, seconds=0)
    assert result.inputs == {"x": (5, 1, 3)}


def test_one_array_without_a_name_is_the_only_input():
    np.savez("one.npz", floats(2, 6))
    assert ort_convert.verify(save(unary("y = Neg(x)")), inputs="one.npz").input_sets == ("given",)


def test_sizes_for_made_up_inputs_do_not_bind_given_ones():
    source = unary("y = Neg(x)")
    assert against(source, source, inputs={"x": floats(2, 6)}, dims={"N": 5}).ok


def samples_of(given):
    return Samples(given, tables(ort_convert.dumps(model(TEXT.format("Relu")))).graph)


def test_a_generator_can_be_read_again_in_any_order():
    samples = samples_of({"x": np.float64(X[0] * n), "ids": IDS} for n in range(3))
    assert [sample.label for sample in samples.all] == ["sample 0", "sample 1", "sample 2"]
    for n in (2, 0, 1, 2):
        np.testing.assert_equal(samples.all[n].read(), {"x": X * n, "ids": IDS})
    assert samples.all[0].read()["x"].dtype == np.float32
    assert 'Input "x" was given its batch axis.' in samples.notes


@pytest.mark.parametrize(
    ("sample", "cause"),
    [((X, IDS), "give a mapping"), ({}, "give a mapping"), ({"x": floats(1, 4)}, "has the shape")],
)
def test_a_wrong_item_of_an_iterable_is_named_at_once(sample, cause):
    with pytest.raises(ConvertError, match=f"^sample 1: .*{cause}"):
        samples_of([{"x": X, "ids": IDS}, sample])


@pytest.mark.parametrize("inputs", ["", []])
def test_an_empty_path_or_list_is_not_judged(inputs):
    result = against(unary("y = Neg(x)"), unary("y = Neg(x)"), inputs=inputs)
    assert "holds no" in result.unjudged[0]
