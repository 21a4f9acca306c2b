"""Our schema against the bindings in the onnxruntime wheel."""

import importlib
import inspect
import pkgutil
import re

import onnxruntime.tools.ort_format_model  # noqa: F401  (puts the bindings on sys.path)
import pytest

from ort_convert.formats.ort.generated import ort_generated as ours
from ort_convert.graph import elements
from ort_convert.graph.model import KIND_NAMES

PACKAGE = "ort_flatbuffers_py.fbs"
THEIR_NAMES = {m.name for m in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)}
TRAINING_ONLY = {
    *("Checkpoint", "FloatProperty", "IntProperty", "ModuleState", "OptimizerGroup"),
    *("ParameterOptimizerState", "PropertyBag", "StringProperty"),
}


def facts(module, name):
    """An enum's values, or each call with its numbers that a table's functions make."""
    found = {key: value for key, value in vars(getattr(module, name)).items() if type(value) is int}
    for key, function in vars(module).items():
        if re.fullmatch(rf"{name}(Add[A-Z]\w*|Start|Start\w+Vector)|Create{name}", key):
            calls = re.findall(r"builder\.(\w+)\((.*)\)", inspect.getsource(function))
            found[key] = [(call, re.findall(r"(?<!\w)-?\d+", text)) for call, text in calls]
    return found


def test_we_have_every_table_and_enum():
    assert {
        n for n, value in vars(ours).items() if inspect.isclass(value)
    } == THEIR_NAMES - TRAINING_ONLY


@pytest.mark.parametrize("name", sorted(THEIR_NAMES - TRAINING_ONLY))
def test_slots_widths_defaults_and_values_agree(name):
    expected = facts(importlib.import_module(f"{PACKAGE}.{name}"), name)
    assert expected
    assert facts(ours, name) == expected


def test_our_constants_follow_the_schema():
    for name, number in facts(ours, "TensorDataType").items():
        assert number == 0 or elements.element_name(number) == name.lower()
    assert max(facts(ours, "TensorDataType").values()) == elements.LAST_STORABLE
    for name, number in facts(ours, "AttributeType").items():
        assert KIND_NAMES[number] == name
