"""The errors of the public interface, and how text from a model enters a message."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class ConvertError(Exception):
    """A model was refused. The message gives the place, the cause and the remedy."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(cause, place)
        self.cause = cause
        self.place = place

    def within(self, outer: str) -> "ConvertError":
        """Put an enclosing part of the model in front of the place."""
        return type(self)(self.cause, join_places(outer, self.place))

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.cause}" if self.place else self.cause)


class InvalidModelError(ConvertError):
    """The file is damaged, or the model breaks the rules of its format."""


class ChangedTensorError(InvalidModelError):
    """The numbers of a tensor are not those that were converted."""

    places: tuple[str, ...] = ()  # The places of all changed tensors in the file.


class UnsupportedModelError(ConvertError):
    """The model is sound, but the format or the runtime cannot take it."""


class LimitError(UnsupportedModelError):
    """The model would take unbounded time or memory, in the runtime as well as here."""


# Checks hand what they find to one of these: conversion raises, validation collects.
Reporter = Callable[[ConvertError], None]


def raise_error(error: ConvertError) -> None:
    raise error


def printable(text: str) -> str:
    """Escape line breaks, terminal codes and bytes that are not UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(name: str) -> str:
    shown = name if len(name) <= 200 else name[:200] + "..."
    return '"' + printable(shown.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def listed(names: Iterable[str], spell: Callable[[str], str] = quote, most: int = 12) -> str:
    spelled = list(map(spell, names))
    more = len(spelled) - most
    return ", ".join(spelled[:most]) + f" and {more:,} more" * (more > 0)


def join_places(*places: str) -> str:
    return " › ".join(filter(None, places))


def item_place(field: str, index: int, name: str = "") -> str:
    """For example `graph.node[12] "conv1"`."""
    return f"{field}[{index}] {quote(name)}" if name else f"{field}[{index}]"


def attribute_place(name: str) -> str:
    return f"attribute {quote(name)}"


def describe_error(error: Exception, about: str = "") -> str:
    """One line for the user. It names an OSError's file, unless the line is `about` that file."""
    if not isinstance(error, OSError) or not error.strerror:
        return printable(str(error))
    name = str(error.filename or about)
    return printable(error.strerror if name == about else f"{name}: {error.strerror}")


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Put this path in front of the place of any error, to say which file it is about."""
    try:
        yield
    except ConvertError as error:
        raise error.within(str(path)) from None


def one_line(error: Exception) -> str:
    """The message of another library's error, fit to stand inside one of ours."""
    return " ".join(str(error).split()).rstrip(".")
