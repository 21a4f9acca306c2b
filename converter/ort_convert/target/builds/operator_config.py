"""The operator config of a reduced build: write it, and read it as its author meant it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ort_convert.errors import InvalidModelError, UnsupportedModelError, quote

GLOBAL_TYPES = "!globally_allowed_types"
ALL_OPERATORS = "!no_ops_specified_means_all_ops_are_required"
HEADER = "# Operators for a reduced ONNX Runtime build. Written by ort-convert ops-config."
CUSTOM = "custom"
BOM = "\ufeff"
EXPECTED_LINE = "expected domain;opset;operator,operator such as ai.onnx;13;Add,Mul"
TYPE_NAME = re.compile(r"[A-Za-z_][\w:]*", re.ASCII)
# Any other name could end the entry, or the line, and start another.
SAFE_NAME = re.compile(r"[^\s;,{}#!]([^;,{}]*[^\s;,{}])?")
ENTRY_NAME = re.compile(r"[^,{]*")


class Operator(NamedTuple):
    domain: str  # The default domain is spelled "ai.onnx".
    name: str


class Position(NamedTuple):
    """Where a node has a type, such as ("inputs", "0"). ("custom", "") holds OneHot's triples."""

    side: str
    slot: str


TypeName = str | tuple[str, ...]
Types = dict[Position, set[Any]]


class OperatorConfig:
    def __init__(self) -> None:
        self.opsets: dict[Operator, set[int]] = defaultdict(set)
        self.types: dict[Operator, Types] = {}  # An operator that is not here keeps all its types.
        self.global_types: set[str] | None = None
        self.keeps_all_operators = False

    def add(self, operator: Operator, opsets: set[int], types: Types | None) -> None:
        """Widen the config. A use that limits no types lifts the limits of all the others."""
        if operator not in self.opsets:
            if types:
                self.types[operator] = {at: set(names) for at, names in types.items()}
        elif not types:
            self.types.pop(operator, None)
        elif operator in self.types:
            known = self.types.pop(operator)
            # A value without a list has no limit either, but the first Slice just lacks input 1.
            positions = known.keys() & types.keys()
            if operator == ("ai.onnx", "Slice"):
                positions |= {Position("inputs", "1")} & (known.keys() | types.keys())
            if positions:
                self.types[operator] = {
                    at: known.get(at, set()) | types.get(at, set()) for at in positions
                }
        self.opsets[operator] |= opsets

    def text(self) -> str:
        lines = [HEADER]
        if self.global_types is not None:
            lines.append(f"{GLOBAL_TYPES};{','.join(sorted(self.global_types))}")
        if self.keeps_all_operators:
            return "\n".join([*lines, ALL_OPERATORS]) + "\n"
        grouped: dict[tuple[str, int], list[str]] = defaultdict(list)
        for operator, opsets in sorted(self.opsets.items()):
            for name in operator:
                if not (SAFE_NAME.fullmatch(name) and name.isprintable()):
                    raise UnsupportedModelError(
                        f"a config cannot hold the name {quote(name)}. Rename it."
                    )
            # The build keeps only the last types that it reads, so each mention has them all.
            entry = operator.name + (
                type_json(self.types[operator]) if operator in self.types else ""
            )
            for opset in opsets:
                grouped[operator.domain, opset].append(entry)
        lines += [
            f"{d};{opset};{','.join(entries)}" for (d, opset), entries in sorted(grouped.items())
        ]
        return "\n".join(lines) + "\n"


def type_json(types: Types) -> str:
    document: dict[str, Any] = {}
    for position in sorted(types, key=lambda at: (at.side, int(at.slot or 0))):
        names = sorted(types[position])
        if position.side == CUSTOM:
            document[position.side] = names
        else:
            document.setdefault(position.side, {})[position.slot] = names
    return json.dumps(document)


def config_text(data: bytes) -> str:
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError:
        raise InvalidModelError(
            "neither a model nor a config in UTF-8. Save it as UTF-8."
        ) from None
    if not text.removeprefix(BOM).strip():
        raise InvalidModelError("the file is empty. Write the config again.")
    return text


def parse_config(data: bytes) -> OperatorConfig:
    """Unlike in the build, types of one operator add up and a comment may end any line."""
    config = OperatorConfig()
    for number, whole in enumerate(config_text(data).splitlines(), 1):
        # Files that were joined have a BOM each.
        line = whole.removeprefix(BOM).partition("#")[0].strip()
        try:
            _parse_line(line, config)
        except ValueError as error:
            raise InvalidModelError(f"{error}: {quote(line)}", f"line {number}") from None
    # The build ignores this directive if the config lists any operator.
    config.keeps_all_operators &= not config.opsets
    if config.global_types is not None and config.types:
        raise InvalidModelError(
            f"it has both {GLOBAL_TYPES} and types per operator. Remove either."
        )
    return config


def _parse_line(line: str, config: OperatorConfig) -> None:
    if not line:
        return
    head, *rest = (part.strip() for part in line.split(";"))
    if line == ALL_OPERATORS:
        config.keeps_all_operators = True
    elif head == GLOBAL_TYPES and len(rest) == 1:
        (names,) = rest
        config.global_types = (config.global_types or set()) | _type_names(names.split(","))
    elif len(rest) != 2 or not head:
        raise ValueError(EXPECTED_LINE)
    else:
        opsets, entries = rest
        if not re.fullmatch(r"[0-9]+(\s*,\s*[0-9]+)*", opsets):
            raise ValueError(EXPECTED_LINE)
        for name, types in _entries(entries):
            operator = Operator(domain=head, name=name)
            config.opsets[operator] |= set(map(int, opsets.split(",")))
            if types and operator not in config.types:
                config.types[operator] = types
            elif types:
                config.add(operator, set(), types)


def _entries(text: str) -> Iterator[tuple[str, Types]]:
    while text:
        found = ENTRY_NAME.match(text)
        assert found
        name, text = found[0].strip(), text[found.end() :]
        types: Types = {}
        if text.startswith("{"):
            try:
                document, end = json.JSONDecoder().raw_decode(text)
                types, text = _types(document), text[end:].lstrip()
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise ValueError(f"the types of {quote(name)} are malformed") from None
        if text[:1] not in ("", ",") or (types and not name):
            raise ValueError("expected operators separated by commas")
        text = text[1:]
        if name:
            yield name, types


def _types(document: dict[str, Any]) -> Types:
    types: Types = {}
    for side, entries in document.items():
        if side == CUSTOM:
            types[Position(side, "")] = {(a, b, c) for a, b, c in entries if _type_names([a, b, c])}
        elif side in ("inputs", "outputs"):
            types |= {
                Position(side, str(int(index))): _type_names(names)
                for index, names in entries.items()
            }
        else:
            raise ValueError(side)
    return {position: names for position, names in types.items() if names}


def _type_names(names: list[str]) -> set[str]:
    if not isinstance(names, list) or not all(TYPE_NAME.fullmatch(name.strip()) for name in names):
        raise ValueError("expected names of types, such as float,int64_t")
    return {name.strip() for name in names}
