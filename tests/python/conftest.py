import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tokenferry import _native

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--need-gpu", action="store_true", help="fail where GPU tests would be skipped"
    )


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available() and _native.cuda_info().gpus:
        return
    reason = f"no GPU: {_native.cuda_info().problem or 'PyTorch sees none'}"
    if config.getoption("--need-gpu"):
        raise pytest.UsageError(reason)
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def _no_tuning_of_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENFERRY_TUNING", str(tmp_path_factory.mktemp("tuning") / "tuning.json"))
        patch.delenv("TOKENFERRY_PLATFORM", raising=False)
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    _native.generate_key_file(os.fsencode(path))
    return path
