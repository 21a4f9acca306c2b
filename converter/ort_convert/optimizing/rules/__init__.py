"""The rules, by family. Within a stage they are tried in the order of this list."""

from importlib import import_module

FAMILIES = (
    *("tied", "folding", "branches", "redundant", "layout", "activations", "norms", "scales"),
    *("convolutions", "products", "pairs", "groups", "blocks", "channels"),
    *("equivalents", "filters"),
)

for _family in FAMILIES:
    import_module(f"{__name__}.{_family}")
