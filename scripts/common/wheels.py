"""The onnxruntime releases that the project knows, and how to run Python under each."""

import os
import subprocess
from pathlib import Path

# The first patch of each release that has a wheel: later ones only add.
RELEASES = {f"1.{minor}": f"1.{minor}.{int(minor == 24)}" for minor in range(15, 33)}
FIRST_WITH_NUMPY_2 = "1.19"
ARM_TOOLS = Path(__file__).resolve().parents[2] / ".tools/arm"
ARM_CORE = (
    "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    "CPU part\t: 0xd0c\nCPU revision\t: 0\n\n"
)


def numpy_for(release: str) -> str:
    releases = list(RELEASES)
    return "numpy" if releases.index(release) >= releases.index(FIRST_WITH_NUMPY_2) else "numpy<2"


def wheel_python(release: str) -> list[str]:
    """The start of a command that runs Python 3.11 with that release and nothing else."""
    numpy = numpy_for(release)
    return [
        *("uv", "run", "--quiet", "--isolated", "--no-project", "--python", "3.11"),
        *("--with", f"onnxruntime=={RELEASES[release]}", "--with", numpy, "python"),
    ]


def arm_wheels(*requirements: str) -> Path:
    """A folder with these aarch64 wheels, without their dependencies."""
    folder = ARM_TOOLS / "wheels" / requirements[0].replace("<", "-below-")
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
    platform = ["--python-platform", "aarch64-manylinux_2_28", "--python-version", "3.11"]
    subprocess.run([*install, *platform, "--target", str(folder), *requirements], check=True)
    return folder


def from_conda_forge(prefix: Path, *arguments: str) -> Path:
    if not (prefix / "bin").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
        source = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *source, *arguments], check=True)
    return prefix


def arm_python(*folders: Path) -> list[str]:
    """The start of a command that runs Python 3.11 on an emulated aarch64 CPU that has SME."""
    # Debian's qemu 7.2 gets SME wrong.
    qemu = from_conda_forge(ARM_TOOLS / "qemu", "qemu-execve-aarch64") / "bin/qemu-execve-aarch64"
    packages = ["python=3.11", "sysroot_linux-aarch64=2.28", "libstdcxx"]
    prefix = from_conda_forge(ARM_TOOLS / "python", "--platform", "linux-aarch64", *packages)
    # qemu looks here first. The runtime crashes on import if it reads the host's description.
    sysroot = prefix / "aarch64-conda-linux-gnu/sysroot"
    (sysroot / "proc").mkdir(exist_ok=True)
    (sysroot / "proc/cpuinfo").write_text("".join(map(ARM_CORE.format, range(os.cpu_count() or 1))))
    return [
        *(
            str(qemu),
            "-cpu",
            "max,pauth-impdef=on",
        ),  # The standard pointer signatures emulate slowly.
        *("-L", str(sysroot)),
        *("-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"),
        *("-E", f"PYTHONPATH={':'.join(map(str, folders))}"),
        str(prefix / "bin/python3.11"),
    ]
