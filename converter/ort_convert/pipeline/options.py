"""The options of a conversion, declared once: for the library, the command and the stages."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from ort_convert.graph.streams.source import StrPath
from ort_convert.graph.value_types import Sizing
from ort_convert.target.facts import ANY_PLATFORM, PLATFORMS, PROVIDERS
from ort_convert.target.operators.releases import NEWEST_RELEASE, parse_release
from ort_convert.target.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])
LEVELS = {"cpu": "cpu", "standard": "standard", "none": None}
LEVELS |= {"fixed": "cpu", "runtime": "standard"}  # These are the official converter's names.
LARGEST_SIZE = 2**31 - 1


class Flag(NamedTuple):
    """How an option is shown. The flag is named as the keyword is, unless `name` says otherwise."""

    help: str
    metavar: str | None = None
    choices: Sequence[str] | None = None
    name: str = ""


class DefaultLevel(str):
    """A level that the user has not named."""


class Options(NamedTuple):
    supplement: Annotated[
        bool,
        Flag(
            "the supplement lets to-onnx restore the source; without it, the file runs the same",
            name="--no-supplement",
        ),
    ] = True
    optimize: Annotated[
        str | None,
        Flag(
            "`cpu` (the default) is for the CPU; `standard` keeps to standard operators, as CoreML "
            "and NNAPI need; `none` leaves the operators as exported. `fixed` and `runtime` are "
            "the official converter's names for `cpu` and `standard`",
            "LEVEL",
        ),
    ] = DefaultLevel("cpu")
    weights: Annotated[
        str | None,
        Flag(
            "store the weights smaller: int8 makes about a quarter of the size. This is lossy, and "
            "the source cannot be restored",
            choices=("int8", "int4", "float16"),
        ),
    ] = None
    keep_float: Annotated[
        Sequence[str],
        Flag(
            "with smaller weights, leave the layers or weights of this name as they are; `*` "
            "stands for any text",
            "PATTERN",
        ),
    ] = ()
    calibrate: Annotated[
        StrPath | Iterable[Mapping[str, Any]] | None,
        Flag(
            "with int8 or int4 weights, a folder of real inputs, one .npz file for each: "
            "convolutions then compute in integers, and the error is measured (needs onnxruntime)",
            "SAMPLES",
        ),
    ] = None
    max_error: Annotated[
        float | None,
        Flag("with samples, write the fastest file whose relative error is within this", "E"),
    ] = None
    outputs: Annotated[
        Sequence[str],
        Flag("with samples, measure only these outputs; `*` stands for any text", "PATTERN"),
    ] = ()
    runtime_version: Annotated[
        str | None,
        Flag(
            "the oldest release of ONNX Runtime that your app uses. Naming it can make the file "
            "faster, and a model that it cannot run is refused",
            "X.Y",
        ),
    ] = None
    target_platform: Annotated[
        str | None,
        Flag(
            "the app runs on this platform only (default: any), which can make the file faster",
            choices=tuple(PLATFORMS),
        ),
    ] = None
    provider: Annotated[
        str | None,
        Flag(
            "the execution provider of your app: write what it takes. For CoreML and NNAPI, the "
            "default level is then `standard`",
            choices=tuple(PROVIDERS),
        ),
    ] = None
    build_config: Annotated[
        StrPath | None,
        Flag("the operator config of your app's reduced build: use only its kernels", "FILE"),
    ] = None
    dims: Annotated[
        Mapping[str, int] | None,
        Flag("fix an input size by its name, as in batch=1", "NAME=N", name="--dim"),
    ] = None
    shapes: Annotated[
        Mapping[str, Sequence[int]] | None,
        Flag("fix the shape of an input, as in image=1,3,32,32", "INPUT=N,N,...", name="--shape"),
    ] = None
    constant_weights: Annotated[
        bool,
        Flag("take weights off the list of inputs, where old exporters put them, to optimise them"),
    ] = False
    skip_rules: Annotated[
        Sequence[str], Flag("turn off this rule of the optimiser", "NAME", name="--skip-rule")
    ] = ()
    keep_traces: Annotated[
        bool, Flag("keep the exporter's stack traces and paths, which name folders and quote code")
    ] = False
    allow_unsupported: Annotated[
        bool,
        Flag(
            "for other providers: keep float16, and nodes that the CPU cannot run. The default "
            "level is then `standard`"
        ),
    ] = False
    custom_op_library: Annotated[
        StrPath | None,
        Flag("the shared library of the model's custom operators (needs onnxruntime)", "LIB"),
    ] = None
    explain: Annotated[bool, Flag("report what has changed, and what was left and why")] = False
    shares_sizes: bool = False  # Whether `dims` and `shapes` are for several models at once.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Check the keywords and their values, and raise as a plain function would."""
        for name in sorted(given.keys() - FLAGS.keys()):
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        options = cls(**{name: _checked(name, value) for name, value in given.items()})
        provider = PROVIDERS.get(options.provider or "")
        is_standard = not provider.is_gpu if provider else options.allow_unsupported
        if is_standard and not options.is_level_named:
            options = options._replace(optimize=DefaultLevel("standard"))
        if options.keep_float and not options.weights:
            raise ValueError("keep_float exempts layers from `weights`, which is not given")
        if options.calibrate is None and (options.max_error is not None or options.outputs):
            raise ValueError("--max-error and --outputs need the samples of --calibrate")
        if options.calibrate is not None and options.weights not in ("int8", "int4"):
            raise ValueError("--calibrate goes with --weights int8 or int4")
        if options.calibrate is not None and not options.level:
            raise ValueError("--calibrate needs the optimiser, so leave out --optimize none")
        if options.skip_rules:
            _check_skipped(options.skip_rules, options.level)
        return options._replace(supplement=options.supplement and not options.weights)

    @property
    def level(self) -> str | None:
        return LEVELS[self.optimize or "none"]

    @property
    def is_level_named(self) -> bool:
        return not isinstance(self.optimize, DefaultLevel)

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.dims or {}, self.shapes or {}, self.shares_sizes)

    def for_model(self, model: Path | None) -> "Options":
        """Where the samples' folder has one for this model, as `verify` reads them, take that."""
        if model and isinstance(self.calibrate, str | os.PathLike):
            names = [*model.absolute().parent.parts[1:], model.stem]
            for folder in (Path(self.calibrate, *names[at:]) for at in range(len(names))):
                if os.path.isdir(folder):
                    return self._replace(calibrate=folder)
        return self

    def target(self) -> Target:
        version = self.runtime_version
        target = Target(
            release=parse_release(version) if version else NEWEST_RELEASE,
            allow_unsupported=self.allow_unsupported,
            repacks=bool(self.level),
            is_named=bool(version),
            platform=PLATFORMS.get(self.target_platform or "", ANY_PLATFORM),
            provider=PROVIDERS.get(self.provider or ""),
        )
        if self.custom_op_library:
            from ort_convert.running.session import custom_type_probe

            target = target._replace(custom_output_types=custom_type_probe(self.custom_op_library))
        if self.build_config:
            from ort_convert.target.builds.build import ReducedBuild

            target = target._replace(build=ReducedBuild(self.build_config))
        return target


FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0]
    for name, hint in Options.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


def taking_options(function: Function) -> Function:
    """Let `help` and `inspect.signature` show the options in place of `**options`."""
    from inspect import Parameter, signature

    own, defaults = signature(function), Options._field_defaults
    flags = {name: flag for name, flag in FLAGS.items() if name not in own.parameters}
    shared = [Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name]) for name in flags]
    parameters = [*[*own.parameters.values()][:-1], *shared]
    vars(function)["__signature__"] = own.replace(parameters=parameters)
    lines = (f"        {name}: {flag.help}" for name, flag in flags.items())
    function.__doc__ = "\n".join([function.__doc__ or "", "    Options of a conversion:", *lines])
    return function


def _checked(name: str, value: Any) -> Any:
    """Check an option's value, and return it in the one form that the stages read."""
    choices = LEVELS if name == "optimize" else FLAGS[name].choices
    if choices and value is not None and value not in list(choices):
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")
    if Options._field_defaults[name] == ():
        return (value,) if isinstance(value, str) else tuple(value or ())
    if name == "runtime_version" and value:
        parse_release(value)
    if name == "max_error" and value is not None and not 0 < value < float("inf"):
        raise ValueError(f"the largest error is a finite number above 0, not {value}")
    if name == "dims" and value:
        return {key: _size(size) for key, size in value.items()}
    if name == "shapes" and value:
        return {key: tuple(map(_size, shape)) for key, shape in value.items()}
    return value


def _size(given: int) -> int:
    if not 0 <= (size := operator.index(given)) <= LARGEST_SIZE:
        raise ValueError(f"a size is from 0 to {LARGEST_SIZE:,}, not {given}")
    return size


def _check_skipped(names: Iterable[str], level: str | None) -> None:
    from ort_convert.passes.optimizing import RULES

    if unknown := sorted(map(repr, {*names} - RULES.keys())):
        raise ValueError(
            f"there is no rule {' or '.join(unknown)}. The rules are {', '.join(sorted(RULES))}"
        )
    if not level:
        raise ValueError("only the levels cpu and standard have rules to skip")
