"""What exporters write about the machine that they ran on. All other text is the user's."""

import re
from collections.abc import Mapping

ABSOLUTE = r"(?:[A-Za-z]:)?[/\\]"
SCRIPT = rf"(?:{ABSOLUTE}.*|<.*>|\S+\.py|.*\.py(?=\(.*\n.*\(\d+\): ))"
# A stack trace starts with a frame, on a line of its own. Prose that quotes one does not.
FRAME = re.compile(
    r'\s*(?:(?:Serialized +)?File "[^"\n]+", line \d+(?:, in .+)?'  # Python and torch.export.
    rf"|{SCRIPT}\(\d+\): [^\s\d]\S*"  # TorchScript.
    rf"|(?:{ABSOLUTE}.*|\S+)\.py(?::\d+){{1,4}} \(\S+\))\r?$",  # JAX.
    re.MULTILINE,
)
TRACE_KEY = re.compile(r"pkg\..*\.(?:stack_?trace|\w*traceback|callsite)")  # PyTorch, jax2onnx.
# tf2onnx's doc string. It becomes one line of a longer one where onnx.compose merges graphs.
CONVERTED_FROM = re.compile(rf"^converted from {ABSOLUTE}.*", re.MULTILINE)
# Every trace below the model's own metadata has one of these, which are quick to search for.
HINTS = (b'", line ', b"): ", b".py:", b"pkg.", b"converted from ")

# An exporter is known by an entry of the model's metadata: its key, and how its value starts.
ULTRALYTICS, OLIVE = ("description", "Ultralytics "), ("olive_version", "")
QUOTED_PATH = rf"""(?:(?<=[ (\[]'){ABSOLUTE}[^']*|(?<=[ (\[]"){ABSOLUTE}[^"]*)"""
# Only the path goes from these entries, since apps read the rest.
PATHS = {
    "description": (
        ULTRALYTICS,
        rf"(?<= model) trained on {ABSOLUTE}(?:.*?\.ya?ml(?![^\s,.;])|.*)",
    ),
    "args": (ULTRALYTICS, QUOTED_PATH),
    "hf_model_name": (OLIVE, rf"^{ABSOLUTE}.*"),
    "quantization_config": (OLIVE, QUOTED_PATH),
}


def cleaned_doc(text: str, is_of_graph: bool = False) -> str:
    """A doc string without its trace."""
    if FRAME.match(text):
        return ""
    return CONVERTED_FROM.sub("", text) if is_of_graph else text


def cleaned_entry(key: str, text: str, model_metadata: Mapping[str, str]) -> str:
    """A value of metadata without its trace. Below the model, `model_metadata` is empty."""
    if TRACE_KEY.fullmatch(key) and re.search(r"[:(]\d|, line \d", text):
        return ""
    if key in PATHS:
        (mark, start), path = PATHS[key]
        if mark in model_metadata and model_metadata[mark].startswith(start):
            return re.sub(path, "", text)
    return cleaned_doc(text)
