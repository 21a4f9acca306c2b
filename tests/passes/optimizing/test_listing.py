"""The page that lists the rules, and the line of each that it shows."""

from ort_convert.passes.optimizing import RULES
from scripts.generate.rules import DESTINATION, page


def test_the_page_is_current():
    assert DESTINATION.read_text("utf-8") == page(), "run python -m scripts.generate.rules"


def test_each_rule_opens_with_the_graph_before_and_after():
    def shows_rewrite(line):
        sides = line.split("  →  ")
        return len(sides) == 2 and all(sides) and line.endswith(".")

    assert [rule.name for rule in RULES.values() if not shows_rewrite(rule.summary)] == []
