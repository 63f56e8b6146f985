import os

import lazy_device
import pytest
import torch
from hosts import needs_ucx
from hypothesis import HealthCheck, settings

from tokenferry import KVStore, _native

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
        patch.delenv("TOKENFERRY_TRANSPORT", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _patience_with_cache_servers():
    """A busy machine may stall a server for seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENFERRY_TEST_CACHE_SILENCE", "60")
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", params=["native", "torch"])
def backend(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param("ucx", marks=needs_ucx),
        pytest.param("collective", marks=pytest.mark.slow),
    ]
)
def transport(request, monkeypatch):
    """What carries rows between hosts, in the ranks that the test starts."""
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", request.param)
    return request.param


@pytest.fixture
def lazy(monkeypatch):
    """The torch back end of a KVStore on the CPU gets streams that put their work off."""
    real = torch.get_device_module
    monkeypatch.setattr(
        torch, "get_device_module", lambda d=None: lazy_device if str(d) == "cpu" else real(d)
    )


@pytest.fixture
def kv_backend(backend, lazy, monkeypatch):
    """Runs a test with each back end as the default of every KVStore of this process."""
    monkeypatch.setitem(KVStore.__init__.__kwdefaults__, "backend", backend)
    return backend


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    _native.generate_key_file(os.fsencode(path))
    return path
