"""A drop-in for `python -m onnxruntime.tools.convert_onnx_models_to_ort` and its function.

Arguments, defaults and output names are the official tool's. The optimiser is ours, so only a
custom operator library needs onnxruntime.
"""

import argparse
import enum
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ort_convert.api.batch.jobs import plan_jobs
from ort_convert.api.configs import required_operators
from ort_convert.api.convert import to_onnx
from ort_convert.cli.output import run_command, say
from ort_convert.errors import ConvertError, describe_error, naming
from ort_convert.formats.storage.atomic import staged
from ort_convert.formats.storage.folders import has_model_name
from ort_convert.graph.streams.source import StrPath, open_source
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_ort import write_ort

__all__ = ["OptimizationStyle", "convert_onnx_models_to_ort"]

LEVEL_VARIABLE = "ORT_CONVERT_ONNX_MODELS_TO_ORT_OPTIMIZATION_LEVEL"
# Our level for each of the runtime's, in the style Fixed and in the style Runtime.
LEVELS = {
    "disable": (None, None),
    "basic": ("standard", "standard"),
    **dict.fromkeys(("extended", "layout", "all"), ("cpu", "standard")),
}


class OptimizationStyle(enum.Enum):
    Fixed = 0
    Runtime = 1


def convert_onnx_models_to_ort(
    model_path_or_dir: StrPath,
    output_dir: StrPath | None = None,
    optimization_styles: Sequence[enum.Enum] | None = None,
    custom_op_library_path: StrPath | None = None,
    target_platform: str | None = None,
    save_optimized_onnx_model: bool = False,
    allow_conversion_failures: bool = False,
    enable_type_reduction: bool = False,
) -> None:
    """Convert a model or a folder once per style, and write each style's operator config.

    As in the official function, no styles means no work. Its own enum members serve too.
    """
    given = Path(model_path_or_dir)
    given.stat()
    level = os.environ.get(LEVEL_VARIABLE, "all")
    if level not in LEVELS:
        raise ConvertError(f"{LEVEL_VARIABLE} must be one of {', '.join(LEVELS)}.")
    if given.is_file() and not has_model_name(given, (".onnx",)):
        raise ConvertError("not a model to convert. Name a *.onnx file or a folder.", str(given))
    for style in optimization_styles or ():
        keywords: Any = {
            "optimize": LEVELS[level][style.name == "Runtime"],
            "custom_op_library": custom_op_library_path,
            "target_platform": target_platform,
        }
        options = Options.of(keywords)
        options.target()
        tag = f".{level}" * (level != "all") + ".with_runtime_opt" * (style.name == "Runtime")
        jobs = plan_jobs([given], output_dir, f"{tag}.ort")
        written: list[Path] = []
        for source, destination in jobs:
            try:
                _convert(source, destination, options, save_optimized_onnx_model)
                written.append(destination)
            except (ConvertError, OSError) as error:
                if not allow_conversion_failures:
                    raise
                say(f"error: {describe_error(error)}")
        config = required_operators(written, types=enable_type_reduction).config
        name = "required_operators" + "_and_types" * enable_type_reduction + f"{tag}.config"
        folder = Path(output_dir or (given if given.is_dir() else given.parent))
        with staged() as staging:
            staging.make_folder(folder)
            path = folder / (name if given.is_dir() else f"{given.stem}.{name}")
            staging.write(path, ".config", [config.encode()])
        say(f"{style.name}: converted {len(written)} of {len(jobs)} models")


def _convert(source: Path, destination: Path, options: Options, save_onnx: bool) -> None:
    with naming(source), open_source(source) as opened:
        for warning in write_ort(opened, destination, options, make_folder=True).warnings:
            say(f"warning: {source}: {warning}")
        if save_onnx:
            to_onnx(destination, destination.with_suffix(".optimized.onnx"), optimized=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m ort_convert.compat",
        description="Convert ONNX models to .ort files, with the flags and file names of ONNX "
        "Runtime's own converter. The optimiser is ort-convert's.",
        epilog=f"The environment variable {LEVEL_VARIABLE} sets the level: {', '.join(LEVELS)} "
        "(the default).",
    )
    styles = [style.name for style in OptimizationStyle]
    add = parser.add_argument
    add("model_path_or_dir", type=Path, help="a model, or a folder to search at every depth")
    add("--output_dir", type=Path, help="default: beside each model")
    add(
        "--optimization_style",
        nargs="+",
        choices=styles,
        default=styles,
        help="Fixed is for the CPU, and Runtime for other providers (default: both)",
    )
    add("--enable_type_reduction", action="store_true", help="add element types to the config")
    add(
        "--custom_op_library",
        type=Path,
        help="the shared library of the model's custom operators (needs onnxruntime)",
    )
    add("--save_optimized_onnx_model", action="store_true", help="also save the result as ONNX")
    add(
        "--allow_conversion_failures", action="store_true", help="skip models that fail, and exit 0"
    )
    add("--target_platform", choices=["arm", "amd64"], help="arm keeps int8 activations as int8")
    arguments = vars(parser.parse_args(argv))
    arguments["optimization_styles"] = [
        OptimizationStyle[s] for s in arguments.pop("optimization_style")
    ]
    arguments["custom_op_library_path"] = arguments.pop("custom_op_library")

    def run() -> int:
        convert_onnx_models_to_ort(**arguments)
        return 0

    return run_command(run)


if __name__ == "__main__":
    sys.exit(main())
