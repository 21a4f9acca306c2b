"""The options of a conversion to ORT: as callers give them, and as the stages read them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ort_convert.graph.streams.source import StrPath
from ort_convert.passes.lowering.sizing import NO_SIZING, Sizing
from ort_convert.pipeline.keywords import DEFAULTS, Keywords
from ort_convert.results import Progress
from ort_convert.running import session as runtime
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases, parse_release
from ort_convert.target.target import PROVIDERS, Build, Target

LEVELS = {"cpu": "cpu", "standard": "standard", "none": None, None: None}
LEVELS |= {"fixed": "cpu", "runtime": "standard"}  # The official converter's names.
PLATFORMS = (None, "arm", "amd64", "web")
FORMS = (None, "int8", "int4", "float16")
LARGEST_SIZE = 2**31 - 1


class Options(NamedTuple):
    supplement: bool = True
    keep_traces: bool = False
    level: str | None = None
    is_level_named: bool = True
    weights: str | None = None
    keep_float: tuple[str, ...] = ()
    runtime_version: str | None = None
    provider: str | None = None
    build_config: StrPath | None = None
    allow_unsupported: bool = False
    custom_op_library: StrPath | None = None
    target_platform: str | None = None
    skip_rules: frozenset[str] = frozenset()
    sizing: Sizing = NO_SIZING
    constant_weights: bool = False
    explain: bool = False
    on_progress: Progress | None = None

    @classmethod
    def of(cls, given: Keywords) -> "Options":
        """Raises for a wrong keyword or value, as a function with these parameters would."""
        for name in sorted(given.keys() - DEFAULTS.keys()):
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        full = DEFAULTS | given
        if (full["allow_unsupported"] or full["provider"]) and "optimize" not in given:
            full["optimize"] = "standard"  # Other providers do not know the CPU's fused operators.
        options = cls(
            supplement=full["supplement"] and not full["weights"],
            weights=_one_of(FORMS, "weights", full["weights"]),
            keep_float=_texts(full["keep_float"]),
            keep_traces=full["keep_traces"],
            is_level_named="optimize" in given,
            level=LEVELS[_one_of(LEVELS, "optimize", full["optimize"])],
            runtime_version=full["runtime_version"],
            provider=_one_of((None, *PROVIDERS), "provider", full["provider"]),
            build_config=full["build_config"],
            allow_unsupported=full["allow_unsupported"],
            custom_op_library=full["custom_op_library"],
            target_platform=_one_of(PLATFORMS, "target_platform", full["target_platform"]),
            skip_rules=frozenset(_texts(full["skip_rules"])),
            sizing=sizing(full["dims"], full["shapes"]),
            explain=full["explain"],
            constant_weights=full["constant_weights"],
        )
        if options.runtime_version:
            parse_release(options.runtime_version)
        if options.skip_rules:
            _check_skipped(options.skip_rules, options.level)
        if options.keep_float and not options.weights:
            raise ValueError("keep_float exempts layers from `weights`, which is not given")
        return options

    @property
    def release(self) -> Releases:
        return parse_release(self.runtime_version) if self.runtime_version else NEWEST_RELEASE

    def target(self) -> Target:
        version, library = self.runtime_version, self.custom_op_library
        return Target(
            release=self.release,
            allow_unsupported=self.allow_unsupported,
            repacks=bool(self.level),
            custom_output_types=runtime.custom_type_probe(library) if library else None,
            is_named=bool(version),
            platform=self.target_platform,
            provider=self.provider,
            build=_read_build(self.build_config) if self.build_config else None,
        )


def _read_build(path: StrPath) -> Build:
    from ort_convert.target.builds.build import ReducedBuild

    return ReducedBuild(path)


def _texts(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _one_of(choices: Iterable[str | None], keyword: str, value: str | None) -> str | None:
    if value not in list(choices):
        raise ValueError(f"{keyword} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def sizing(dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None) -> Sizing:
    return Sizing(
        {name: _size(size) for name, size in (dims or {}).items()},
        {name: tuple(map(_size, shape)) for name, shape in (shapes or {}).items()},
    )


def _size(given: int) -> int:
    if not 0 <= (size := operator.index(given)) <= LARGEST_SIZE:
        raise ValueError(f"a size is from 0 to {LARGEST_SIZE:,}, not {given}")
    return size


def _check_skipped(names: frozenset[str], level: str | None) -> None:
    from ort_convert.passes.optimizing import RULES

    if unknown := sorted(map(repr, names - RULES.keys())):
        raise ValueError(
            f"there is no rule {' or '.join(unknown)}. The rules are {', '.join(sorted(RULES))}"
        )
    if not level:
        raise ValueError("only the levels cpu and standard have rules to skip")
