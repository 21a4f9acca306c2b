"""A sample of the graphs that `scripts/check/optimizer_property.py` draws."""

from collections import Counter

import numpy as np
import pytest

from ort_convert.passes.optimizing import RULES
from ort_convert.passes.optimizing.matching import values
from scripts.check import optimizer_property
from scripts.check.drawing import draw
from scripts.check.optimizer_property import COMPARED, EXCUSED, check, outcomes


@pytest.mark.parametrize("first", [0, 100, 200])
def test_drawn_graphs_keep_their_function(first):
    found = dict(outcomes(range(first, first + 100)))
    assert {seed: outcome.failure for seed, outcome in found.items() if outcome.failure} == {}
    counts = sum((outcome.counts for outcome in found.values()), Counter())
    assert counts[COMPARED] > 240 and counts[EXCUSED] < 4
    assert len(counts.keys() & RULES.keys()) > 28


def test_a_seed_gives_one_graph():
    first, second = draw(7), draw(7)
    assert first.model == second.model
    np.testing.assert_equal(first.feeds, second.feeds)


def test_noise_leaves_inputs_and_constants_alone():
    plain, noisy = draw(7), draw(7, noise=1)
    assert list(plain.model.graph.initializer) == list(noisy.model.graph.initializer)
    assert len(noisy.model.graph.node) > len(plain.model.graph.node)
    np.testing.assert_equal(plain.feeds, noisy.feeds)


def test_a_rule_that_is_off_by_a_thousandth_is_found(monkeypatch):
    def misread(graph, name):
        found = values(graph, name)
        return None if found is None else found * 1.001

    monkeypatch.setattr("ort_convert.passes.optimizing.matching.values", misread)
    monkeypatch.setattr(optimizer_property, "NOISY_RUNS", 2)
    assert any("is off by" in check(seed).failure for seed in range(20))
