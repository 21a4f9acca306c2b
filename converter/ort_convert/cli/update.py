"""The --update of to-ort: open the record of an earlier run with the same settings."""

import hashlib
import os
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from ort_convert import __version__
from ort_convert.api.batch.updating import Ledger
from ort_convert.formats.storage.stamps import identity

PACKAGE = Path(__file__).parents[1]
# These arguments change no output. --json is not among them, since it adds a digest to the record.
IRRELEVANT = {"command", "depfile", "explain", "jobs", "models", "output", "usage_error"}


def open_ledger(arguments: Namespace) -> Ledger:
    models, output = arguments.models, arguments.output
    if not all(map(os.path.isdir, models)) or (output is None and len(models) > 1):
        arguments.usage_error("--update takes a folder of models, or several with -o")
    settings = {name: value for name, value in vars(arguments).items() if name not in IRRELEVANT}
    settings |= {"ort-convert": __version__, "code": _digest_of_code(), "onnx": version("onnx")}
    if config := arguments.build_config:
        settings["build_config"] = identity(Path(config))
    if library := arguments.custom_op_library:
        settings["custom_op_library"] = identity(Path(library))
    if arguments.calibrate:
        from ort_convert.running.samples import sample_paths

        files = filter(Path.is_file, sample_paths(arguments.calibrate))
        settings["calibrate"] = [(file.name, identity(file)) for file in files]
    if library or arguments.calibrate:
        from ort_convert.running import session as runtime

        settings["onnxruntime"] = runtime.require().__version__
    return Ledger(Path(output or models[0]), repr(sorted(settings.items())))


def _digest_of_code() -> str:
    """The version number alone misses an upgrade between two releases."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        if "__pycache__" not in path.parts[len(PACKAGE.parts) :] and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
