"""Read a config exactly as a build with type reduction does, and name the lines that it misreads.

The build forgives less than `parse_config`: it stops at some lines and takes others literally.
"""

import json
import re
from collections.abc import Iterator

from ort_convert.errors import InvalidModelError, quote
from ort_convert.target.builds.kernel_types import (
    CPP_TYPES,
    PACKED_TYPES,
    RECORDED,
    TRIPLE,
    has_kernel,
    registered_by,
)
from ort_convert.target.builds.operator_config import (
    ALL_OPERATORS,
    BOM,
    ENTRY_NAME,
    EXPECTED_LINE,
    GLOBAL_TYPES,
    Operator,
    OperatorConfig,
    Position,
    Types,
    config_text,
    type_json,
)

LINE_END = re.compile(r"\r\n?|\n")
PLAIN_NAME = re.compile(r"[\w.\-]+", re.ASCII)
WITHOUT_BOM = "Save the file as UTF-8 without a BOM."
OWN_LINE = "Move the comment to a line of its own."
KERNEL_TYPES = {*CPP_TYPES.values(), *PACKED_TYPES.values()}


class _BuildStopsError(Exception):
    """The build stops at a line. The message gives the cause and the remedy."""


def read_as_build(data: bytes) -> tuple[OperatorConfig, list[str]]:
    """Return what the build keeps, and a warning for each misread line. Raise where it stops."""
    reading = _BuildReader()
    for number, whole in enumerate(LINE_END.split(config_text(data)), 1):
        line = whole.strip()
        try:
            reading.read(line, number)
        except _BuildStopsError as error:
            raise _refusal(_plainer_cause(line) or str(error), number) from None
    config = reading.finish()
    return config, [f"line {number}: {text}" for number, text in sorted(reading.warnings)]


def _refusal(cause: str, number: int) -> InvalidModelError:
    return InvalidModelError(f"the build stops here: {cause}", f"line {number}")


def _plainer_cause(line: str) -> str | None:
    if line.startswith(BOM):
        return f"the line begins with a byte order mark. {WITHOUT_BOM}"
    if "#" not in line:
        return None
    try:
        _BuildReader().read(line.partition("#")[0].strip(), 1)
    except _BuildStopsError as error:
        return str(error)
    return f"it reads the comment as part of the line. {OWN_LINE}"


class _BuildReader:
    def __init__(self) -> None:
        self.config = OperatorConfig()
        self.warnings: set[tuple[int, str]] = set()
        self.number = 0
        # Opsets that first appear on one line share one set, as they do in the build.
        self.names: dict[tuple[str, int], set[str]] = {}
        self.typed_at: dict[Operator, int] = {}
        self.global_line = self.all_operators_line = self.first_typed_line = 0

    def warn(self, text: str) -> None:
        self.warnings.add((self.number, text))

    def read(self, line: str, number: int) -> None:
        self.number = number
        if line.startswith(f"{GLOBAL_TYPES};"):
            self._global_types(*line.split(";")[1:])
        elif line == ALL_OPERATORS:
            self.all_operators_line = number
        elif line and not line.startswith("#"):
            self._operators(line)

    def _global_types(self, listed: str, *rest: str) -> None:
        if self.global_line:
            raise _BuildStopsError(
                f"it takes one {GLOBAL_TYPES}. Move these types to line {self.global_line}."
            )
        names = {name.strip() for name in listed.split(",")}
        if "" in names:
            raise _BuildStopsError("a type's name is empty. Give one, or remove the spare comma.")
        if unknown := sorted(names.difference(CPP_TYPES.values())):
            raise _BuildStopsError(f"it takes no type {_with_spelling(unknown[0])}")
        if any(rest):
            self.warn("the build ignores all after the second semicolon. Separate types by commas.")
        self.global_line, self.config.global_types = self.number, names

    def _operators(self, line: str) -> None:
        try:
            domain, versions, entries = (part.strip() for part in line.split(";"))
            opsets = [int(version) for version in versions.split(",")]
        except ValueError:
            expected = EXPECTED_LINE
            if line.startswith("!"):
                expected = f"expected {GLOBAL_TYPES};type,type or {ALL_OPERATORS}"
            raise _BuildStopsError(f"{expected}, not {quote(line)}.") from None
        if domain.startswith(BOM):
            self.warn(
                "the build reads the byte order mark as part of the domain, and keeps none of "
                f"this line's operators. {WITHOUT_BOM}"
            )
        elif not PLAIN_NAME.fullmatch(domain):
            self.warn(
                f"the build knows no domain {quote(domain)}, and keeps none of this line's "
                "operators. Write the bare name, such as ai.onnx."
            )
        if "#" in entries:
            self.warn(f"the build reads the comment as part of the operators' names. {OWN_LINE}")
        names = set()
        for name, document in self._entries(entries):
            names.add(name)
            if name and "#" not in entries and not PLAIN_NAME.fullmatch(name):
                self.warn(
                    f"the build reads {quote(name)} as one operator, and knows none of that name. "
                    "Write bare names with commas between them."
                )
            if document:
                self._limit(Operator(domain, name), document)
        self._add(domain, opsets, names)

    def _entries(self, text: str) -> Iterator[tuple[str, str]]:
        """Give each operator's name with its types in JSON, if it has any."""
        if "{" in text:
            self.first_typed_line = self.first_typed_line or self.number
        start = 0
        while start < len(text):
            found = ENTRY_NAME.match(text, start)
            assert found
            name, end = found[0].strip(), found.end()
            if end == 0 and text[0] == "{":
                # The build takes a brace at the very start for part of a name.
                name = text.partition(",")[0]
                end = len(name)
            opening = end
            if text.startswith("{", opening):
                end = _end_of_object(text, opening)
                if text[end : end + 1].strip() not in ("", ",", "#"):
                    self.warn(
                        f"the build takes the {quote(text[end])} after the types of {quote(name)} "
                        "for a comma. Put a comma before it."
                    )
            yield name, text[opening:end]
            start = end + 1

    def _add(self, domain: str, opsets: list[int], names: set[str]) -> None:
        for opset in opsets:
            listed = self.names.setdefault((domain, opset), names)
            if added := names - listed - {""}:
                for (_, other), shared in self.names.items():
                    if shared is listed and other not in opsets:
                        self.warn(
                            f"the build also keeps {quote(','.join(sorted(added)))} for opset "
                            f"{other}, which shares an earlier line with {opset}. Give each opset "
                            "its own line."
                        )
            listed |= names

    def _limit(self, operator: Operator, document: str) -> None:
        name = quote(operator.name)
        if operator not in RECORDED:
            if PLAIN_NAME.fullmatch(operator.domain):
                self.warn(f"the build ignores types for {name}. Remove them.")
            return
        try:
            types = _types(document, RECORDED[operator] == [TRIPLE])
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise _BuildStopsError(
                f"the types of {name} are malformed. Write them as {_example(RECORDED[operator])}."
            ) from None
        for listed in (listed for names in types.values() for listed in names):
            for unknown in set(listed if isinstance(listed, tuple) else [listed]) - KERNEL_TYPES:
                self.warn(f"the build knows no type {_with_spelling(unknown)}")
        earlier = self.config.types.get(operator, {})
        if any(names - types[at] for at, names in earlier.items() if at in types):
            self.warn(
                f"the build keeps only these types of {name}, and forgets those on line "
                f"{self.typed_at[operator]}. Give them all at each mention."
            )
        self.config.types[operator], self.typed_at[operator] = types, self.number

    def finish(self) -> OperatorConfig:
        config = self.config
        if self.global_line and self.first_typed_line:
            raise _refusal(
                f"it takes {GLOBAL_TYPES} (line {self.global_line}) or types per operator "
                f"(line {self.first_typed_line}), not both. Remove either.",
                max(self.global_line, self.first_typed_line),
            )
        for (domain, opset), names in self.names.items():
            for name in names:
                config.opsets[Operator(domain, name)].add(opset)
        config.keeps_all_operators = bool(self.all_operators_line) and not self.names
        if self.all_operators_line and self.names:
            self.number = self.all_operators_line
            self.warn("the build ignores this line, as the file lists operators. Remove either.")
        for operator, number in self.typed_at.items():
            self.number = number
            self._settle_types(operator)
        return config

    def _settle_types(self, operator: Operator) -> None:
        """An empty list leaves no registration, but sets no limit inside a kernel."""
        types, name = self.config.types[operator], quote(operator.name)
        opsets = [opset for opset in self.config.opsets[operator] if has_kernel(operator, opset)]
        deciding = {at for opset in opsets for at in registered_by(operator, opset)}
        remedy = f"Write them as {_example(RECORDED[operator])}, or remove the braces."
        if deciding - types.keys():
            raise _refusal(f"it does not find the types of {name}. {remedy}", self.number)
        if not all(types[at] for at in deciding):
            self.warn(f"the build finds no types for {name}, and drops its kernels. {remedy}")
        for position in [at for at in types if not types[at] and at not in deciding]:
            del types[position]


def _end_of_object(text: str, start: int) -> int:
    """The build counts braces, those inside strings too."""
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] == "{") - (text[index] == "}")
        if not depth:
            return index + 1
    raise _BuildStopsError("a brace is never closed. Close it on the same line.")


def _types(text: str, has_triples: bool) -> Types:
    """The build passes over keys that it does not expect, and takes names as they are written."""
    document = json.loads(text)
    if has_triples:
        return {TRIPLE: {_strings(triple) for triple in document.get(TRIPLE.side, [])}}
    return {
        Position(side, str(int(index))): set(_strings(names))
        for side in ("inputs", "outputs")
        for index, names in document.get(side, {}).items()
    }


def _strings(names: object) -> tuple[str, ...]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError(names)
    return tuple(names)


def _example(positions: list[Position]) -> str:
    if positions == [TRIPLE]:
        return type_json({TRIPLE: {("int64_t", "float", "int64_t")}})
    return type_json({position: {"TYPE"} for position in positions})


def _with_spelling(name: str) -> str:
    spelled = name.strip().lower()
    meant = (CPP_TYPES | {"float32": "float", "float64": "double"}).get(spelled)
    remedy = meant or f"one of {', '.join(CPP_TYPES.values())}"
    return f"{quote(name)}. Write {remedy}."
