"""The rules, by family. Within a stage they are tried in the order of this list."""

from importlib import import_module

FAMILIES = (
    *("rules.tied", "rules.folding", "rules.branches", "rules.redundant", "rules.layout"),
    *("rules.activations", "rules.norms", "rules.scales", "rules.convolutions", "rules.products"),
    *("rules.attention", "rules.attention_operator", "rules.gpu"),
    *("quantized.pairs", "quantized.groups", "quantized.blocks", "quantized.channels"),
    *("quantized.digits", "quantized.symmetric", "quantized.saturation"),
    *("rules.equivalents", "rules.filters", "rules.small_images", "rules.front_ends"),
    "rules.adapting",
)

for _family in FAMILIES:
    import_module(f"ort_convert.passes.optimizing.{_family}")
