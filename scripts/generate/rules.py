"""Write docs/rules.md from the first line of each rule's docstring."""

import argparse
import sys
from pathlib import Path

from ort_convert.passes.optimizing import RULES
from ort_convert.passes.optimizing.context import CPU, GPU
from ort_convert.passes.optimizing.rule import Rule

DESTINATION = Path(__file__).resolve().parents[2] / "docs/rules.md"
INTRODUCTION = """\
<!-- Written by `python -m scripts.generate.rules`. Edit the rules' docstrings instead. -->
# Rules

These are the rewrites that [the optimiser](optimizing.md) makes, in subgraphs too. Each row shows
the graph before and after. A rule fires only where it can prove its conditions.

`--optimize standard` applies the rules of level `standard`, and `--optimize cpu` those of both
levels. At `cpu`, a `standard` rule may write one of the runtime's own operators. With
`--provider webgpu`, the rules of level `webgpu` take the place of those of `cpu`.

`--skip-rule NAME` turns a rule off. These cannot be skipped, since the file would not load without
them:

{required}

Q stands for QuantizeLinear and DQ for DequantizeLinear. Inputs that do not matter to a rewrite,
such as most scales and zero points, are left out.
"""
# Per heading, the modules whose rules it lists.
SECTIONS = {
    "Constants": ("folding", "branches"),
    "Nodes that are not needed": ("redundant",),
    "Reshapes, Transposes and Slices": ("layout",),
    "Activations and norms": ("activations", "norms"),
    "Scales and shifts": ("scales",),
    "Convolutions": ("convolutions", "filters", "small_images", "front_ends"),
    "Attention": ("attention", "attention_operator"),
    "Matrix products": ("products", "tied"),
    "Faster equivalents": ("equivalents",),
    "Providers and reduced builds": ("adapting", "gpu"),
    "Q and DQ nodes": ("pairs",),
    "Integer kernels for QDQ groups": ("groups", "saturation"),
    "Quantised weights": ("blocks", "digits", "symmetric"),
    "Quantised images with their channels last": ("channels",),
}


def page() -> str:
    headings = {module: heading for heading, modules in SECTIONS.items() for module in modules}
    rows: dict[str, list[str]] = {heading: [] for heading in SECTIONS}
    for rule in RULES.values():
        rows[headings[rule.function.__module__.rpartition(".")[2]]].append(_row(rule))
    required = "\n".join(f"- `{rule.name}`" for rule in RULES.values() if rule.is_required)
    return INTRODUCTION.format(required=required) + "".join(
        f"\n## {heading}\n\n| Rule | Level | Rewrite |\n|---|---|---|\n{''.join(table)}"
        for heading, table in rows.items()
    )


def _row(rule: Rule) -> str:
    rewrite = rule.summary.replace("  ", " ").replace("*", r"\*")
    levels = f"{CPU}, {GPU}" if rule.serves_gpu and rule.level == CPU else rule.level
    return f"| `{rule.name}` | {levels} | {rewrite} |\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    if not parser.parse_args().check:
        DESTINATION.write_text(page(), "utf-8", newline="\n")
    elif not DESTINATION.exists() or DESTINATION.read_text("utf-8") != page():
        sys.exit("docs/rules.md is out of date: run python -m scripts.generate.rules")
