"""Arguments that several commands take."""

import sys
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ort_convert.pipeline.options import FLAGS, Options

if TYPE_CHECKING:
    from argparse import _ActionsContainer

ONLY_FOR_WRITING = ("supplement", "explain")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_conversion(
    parser: ArgumentParser, description: str | None = None, own: Sequence[str] = ()
) -> None:
    """The flags that decide what `to-ort` writes, but for the command's own."""
    group = parser.add_argument_group("how to convert", description)
    add_flags(group, *(name for name in FLAGS if name not in (*ONLY_FOR_WRITING, *own)))


def add_flags(parser: "_ActionsContainer", *names: str) -> None:
    """The flags for these fields of `Options`."""
    special: dict[str, dict[str, Any]] = {
        "optimize": {"nargs": "?", "const": "cpu", "default": SUPPRESS},
        "max_error": {"type": number("a number above 0")},
        "dims": {"action": _AddPair, "default": {}, "type": _dimension},
        "shapes": {"action": _AddPair, "default": {}, "type": _shape},
    }
    for name in names:
        flag, default = FLAGS[name], Options._field_defaults[name]
        settings: dict[str, Any] = {"metavar": flag.metavar, "choices": flag.choices}
        settings |= special.get(name, {})
        if isinstance(default, bool):
            settings = {"action": "store_false" if default else "store_true"}
        elif default == ():
            settings |= {"action": "append", "default": []}
        repeats = "; may be repeated" * (settings.get("action") in ("append", _AddPair))
        spelling = flag.name or f"--{name.replace('_', '-')}"
        parser.add_argument(spelling, dest=name, help=flag.help + repeats, **settings)


def keywords(arguments: Namespace, own: Sequence[str] = ()) -> dict[str, Any]:
    """The flags as keywords for the library, which picks the level if none was named."""
    given = {name: value for name, value in vars(arguments).items() if name in FLAGS.keys() - own}
    if arguments.keep_float and not arguments.weights:
        arguments.usage_error("--keep-float goes with --weights")
    try:
        Options.of(given)
    except ValueError as error:
        arguments.usage_error(str(error))
    return given


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        metavar="PATH",
        help="an .npz file, or a folder of those or of test_data_set_* folders; other inputs are "
        "made up",
    )


class _AddPair(Action):
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, pair: Any, _: str | None = None
    ) -> None:
        (name, sizes), given = pair, getattr(namespace, self.dest)
        # In an ASCII locale a name arrives as escaped bytes, which are those of the model's UTF-8.
        name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
        if given.get(name, sizes) != sizes:
            raise ArgumentError(self, f"{name!r} is given as {given[name]} and as {sizes}")
        setattr(namespace, self.dest, given | {name: sizes})


def _dimension(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not number.strip().isdecimal():
        raise ArgumentTypeError(f"expected NAME=N, not {text!r}")
    return name, int(number)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    numbers = listed.split(",") if listed else []
    if not name or not all(number.strip().isdecimal() for number in numbers):
        raise ArgumentTypeError(f"expected INPUT=N,N,..., not {text!r}")
    return name, list(map(int, numbers))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def number(expected: str, most: float = sys.float_info.max) -> Callable[[str], float]:
    """The type of an argument from 0 to `most`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 <= (found := float(text)) <= most:
                return found
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse
