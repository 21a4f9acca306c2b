"""The onnxruntime releases that the project knows, and how to run Python under each."""

# The first patch of each release that has a wheel: later ones only add.
RELEASES = {f"1.{minor}": f"1.{minor}.{int(minor == 24)}" for minor in range(15, 33)}
FIRST_WITH_NUMPY_2 = "1.19"


def wheel_python(release: str) -> list[str]:
    """The start of a command that runs Python 3.11 with that release and nothing else."""
    releases = list(RELEASES)
    numpy = "numpy" if releases.index(release) >= releases.index(FIRST_WITH_NUMPY_2) else "numpy<2"
    return [
        *("uv", "run", "--quiet", "--isolated", "--no-project", "--python", "3.11"),
        *("--with", f"onnxruntime=={RELEASES[release]}", "--with", numpy, "python"),
    ]
