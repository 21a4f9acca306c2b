import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers use every core already.

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "80")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def gpu():
    """Run a model's bytes on the real WebGPU provider. Without one, the test is skipped."""
    from ort_convert import ConvertError
    from ort_convert.running.session import Session
    from ort_convert.target.facts import PROVIDERS
    from tests.support import linear

    try:
        Session(linear().SerializeToString(), provider=PROVIDERS["webgpu"])
    except ConvertError as error:
        pytest.skip(f"needs WebGPU, as under `python -m scripts.common.vulkan`: {error}")
    return lambda data, **feeds: Session(data, provider=PROVIDERS["webgpu"]).run(feeds)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and return its status, stdout and stderr."""
    from ort_convert.cli import main

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
