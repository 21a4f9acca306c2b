"""Ask each release of the WebGPU provider for its kernels. It needs no GPU."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

from scripts.common.wheels import RELEASES, wheel_python

ROOT = Path(__file__).resolve().parents[2]
DESTINATION = ROOT / "converter/ort_convert/target/providers/webgpu_kernels.json"
# The plugin that serves each release of the runtime. Older ones list no kernels without a GPU.
PLUGINS = {"1.30": "0.4.0", "1.31": "0.5.0", "1.32": "0.5.0"}
PROBE = """
import json, os
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
import onnxruntime, onnxruntime_ep_webgpu as plugin
onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
kernels = onnxruntime.capi._pybind_state.get_registered_ep_kernel_defs(plugin.get_ep_name())
print(json.dumps([(k.domain, k.op_name, k.version_range, k.type_constraints) for k in kernels]))
"""


def gather() -> dict[str, list[object]]:
    """By operator: each kernel's first and last version, its types, and its releases as bits."""
    masks: dict[tuple[str, str], int] = defaultdict(int)
    for release, plugin in PLUGINS.items():
        *start, python = wheel_python([*RELEASES][-1])
        command = [*start, "--with", f"onnxruntime-ep-webgpu=={plugin}", python, "-c", PROBE]
        listed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        for domain, name, versions, constraints in json.loads(listed):
            types = {key: " ".join(sorted(constraints[key])) for key in sorted(constraints)}
            label = f"{domain}.{name}" if domain else name
            masks[label, json.dumps([*versions, types])] |= 1 << [*RELEASES].index(release)
    kernels: dict[str, list[object]] = defaultdict(list)
    for (label, kernel), mask in sorted(masks.items()):
        kernels[label].append([*json.loads(kernel), mask])
    return kernels


if __name__ == "__main__":
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in gather().items())
    DESTINATION.write_text("{\n" + ",\n".join(rows) + "\n}\n", "utf-8")
