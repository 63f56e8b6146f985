"""What CI runs of a real `vllm serve`: a dense and a hybrid model."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
pytest.importorskip("openai")

import vllm_models  # noqa: E402
from vllm_checks import PRECISE, SMALL, assert_restores, prompt  # noqa: E402
from vllm_server import Server, connector  # noqa: E402

MODELS = {
    "llama": PRECISE,
    "gated_delta_net": [
        *SMALL,
        "--dtype=bfloat16",
        "--max-num-batched-tokens=512",
        "--num-gpu-blocks-override=16",
    ],
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """They start side by side."""
    started = {}
    try:
        for name, arguments in MODELS.items():
            folder = tmp_path_factory.mktemp(name)
            model = getattr(vllm_models, name)(folder / "model")
            started[name] = Server(model, folder / "log", *arguments, *connector(capacity="128MiB"))
        yield started
    finally:
        for server in started.values():
            server.kill()


@pytest.mark.parametrize("name", MODELS)
def test_a_dropped_prompt_comes_back_with_the_answer_of_vllms_own_hit(servers, name):
    with servers[name] as server:
        for seed in (1, 2):
            assert_restores(server, prompt(seed))
        assert server.metric("external_prefix_cache_hits_total") > 0
