"""The options of the road to ORT, and what they mean to its stages."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ort_convert import runtime
from ort_convert.lowering.sizing import NO_SIZING, Sizing
from ort_convert.operators.releases import NEWEST_RELEASE, parse_release
from ort_convert.operators.target import Target
from ort_convert.results import Progress
from ort_convert.streams.source import StrPath

OWN_LEVELS, RUNTIME_LEVELS = ("cpu", "standard"), ("fixed", "runtime")
LARGEST_SIZE = 2**31 - 1
WITHOUT_RUNTIME = "`to-ort --optimize cpu` optimises without it."


class Options(NamedTuple):
    """The keyword arguments of `to_ort`, and those that only a command has."""

    supplement: bool = True
    optimize: str | None = None
    runtime_version: str | None = None
    allow_unsupported: bool = False
    custom_op_library: StrPath | None = None
    target_platform: str | None = None
    optimization_level: str = "all"
    skip_rules: frozenset[str] = frozenset()
    on_progress: Progress | None = None
    sizing: Sizing = NO_SIZING

    def session_settings(self) -> runtime.Settings:
        return runtime.Settings(
            level=self.optimization_level,
            target_platform=self.target_platform,
            custom_op_library=self.custom_op_library,
        )

    def target(self) -> Target:
        """Check the options, and say what they mean to lowering."""
        if self.optimize not in (None, *OWN_LEVELS, *RUNTIME_LEVELS):
            raise ValueError(
                f"optimize is 'cpu', 'standard', 'fixed', 'runtime' or None, not {self.optimize!r}"
            )
        if self.target_platform not in (None, "arm", "amd64"):
            raise ValueError(f"target_platform is 'arm' or 'amd64', not {self.target_platform!r}")
        check_skipped(self.skip_rules, self.optimize)
        release = parse_release(self.runtime_version) if self.runtime_version else NEWEST_RELEASE
        library = self.custom_op_library
        if library:
            runtime.require()
        elif self.optimize in RUNTIME_LEVELS:
            runtime.require(WITHOUT_RUNTIME)
        probe = runtime.custom_type_probe(library) if library else None
        return Target(
            release=release,
            allow_unsupported=self.allow_unsupported,
            custom_output_types=probe,
            is_named=bool(self.runtime_version),
            platform=self.target_platform,
        )


def sizing(dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None) -> Sizing:
    return Sizing(
        {name: _size(size) for name, size in (dims or {}).items()},
        {name: tuple(map(_size, shape)) for name, shape in (shapes or {}).items()},
    )


def _size(given: int) -> int:
    if not 0 <= (size := operator.index(given)) <= LARGEST_SIZE:
        raise ValueError(f"a size is from 0 to {LARGEST_SIZE:,}, not {given}")
    return size


def rule_names(given: str | Iterable[str] | None) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given or ())


def check_skipped(names: Iterable[str], level: str | None) -> None:
    if not names:
        return
    from ort_convert.optimizing import RULES

    if unknown := sorted(map(repr, set(names) - RULES.keys())):
        raise ValueError(
            f"there is no rule {' or '.join(unknown)}. The rules are {', '.join(sorted(RULES))}"
        )
    if level not in OWN_LEVELS:
        raise ValueError("only the levels cpu and standard have rules to skip")
