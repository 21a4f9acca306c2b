"""How commands print: results on stdout, messages on stderr, and a model's text as text."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from ort_convert.errors import ConvertError, describe_error, printable
from ort_convert.formats.storage.signals import unwinding_on_signals

INTERRUPTED = 130


def show(line: str) -> None:
    """Print a result."""
    print(printable(line), flush=True)


def say(line: str) -> None:
    """Print a message."""
    print(printable(line), file=sys.stderr, flush=True)


def show_json(result: Any) -> None:
    import json
    from dataclasses import asdict

    print(json.dumps(result, indent=2, default=asdict), flush=True)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def with_remedy(text: str, remedy: str | None) -> str:
    return f"{text}; try {remedy}" if remedy else text


def run_command(run: Callable[[], int]) -> int:
    """Run a command. An error of its input or of the machine becomes one line and a status."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The stream was closed before we started.
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):  # Its encoding may lack a character.
            stream.reconfigure(errors="backslashreplace")
    try:
        with unwinding_on_signals():
            return run()
    except BrokenPipeError:  # This happens under `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ConvertError, OSError) as error:
        say(f"error: {describe_error(error)}")
    except MemoryError:
        say("error: out of memory")
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    return 1
