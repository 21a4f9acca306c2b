"""Run a command with Mesa's software Vulkan driver, on which WebGPU needs no GPU.

python -m scripts.common.vulkan pytest
"""

import os
import sys
from pathlib import Path

from scripts.common.wheels import from_conda_forge

PREFIX = Path(__file__).resolve().parents[2] / ".tools/vulkan"


def use_software_driver() -> None:
    """The processes that start from now on find the driver, unless one has been chosen already."""
    if "VK_DRIVER_FILES" not in os.environ:
        from_conda_forge(PREFIX, "mesa-lavapipe=26.2", "libvulkan-loader")
        os.environ["VK_DRIVER_FILES"] = str(next(PREFIX.glob("share/vulkan/icd.d/lvp_*.json")))
        os.environ["LD_LIBRARY_PATH"] = str(PREFIX / "lib")
        os.environ["MESA_SHADER_CACHE_DIR"] = str(PREFIX / "shaders")
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"


if __name__ == "__main__":
    use_software_driver()
    os.execvp(sys.argv[1], sys.argv[1:])
