"""The expert plugin in real vLLM servers on CPU ranks, against one plain rank."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import vllm_models
from paths import SUPPORT
from vllm_checks import CHUNK, PRECISE, assert_close, prompt
from vllm_server import ENVIRONMENT, DidNotStart, Server, connector, plug_in

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PLUGIN = {"TOKENFERRY_VLLM_EXPERTS": "1"}
USUAL = [*PRECISE, "--trust-remote-code"]
SPREAD = ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
PROMPTS = [prompt(0, 2 * CHUNK + 20), prompt(1, 1), prompt(2, 7), prompt(3, 40)]


def with_answers(model):
    modules = {"HF_MODULES_CACHE": str(model.parent / "modules")}
    with Server(model, model.parent / "plain.log", *USUAL, environment=modules) as server:
        return model, [server.complete(tokens) for tokens in PROMPTS]


@pytest.fixture(scope="module")
def qwen3_moe(tmp_path_factory):
    return with_answers(vllm_models.qwen3_moe(tmp_path_factory.mktemp("qwen") / "model"))


@pytest.fixture(scope="module")
def pangu_ultra(tmp_path_factory):
    return with_answers(vllm_models.pangu_ultra(tmp_path_factory.mktemp("pangu") / "model"))


def assert_serves(model, answers, folder, *arguments, variables=None):
    variables = PLUGIN | {"HF_MODULES_CACHE": str(folder / "modules")} | (variables or {})
    arguments = [*USUAL, *SPREAD, *connector(capacity="64MiB"), *arguments]
    with Server(model, folder / "log", *arguments, environment=variables) as server:
        assert "tokenferry exchanges the tokens" in server.log.read_text()
        for engine in (0, 1):  # The other engine runs dummy batches meanwhile.
            assert_close(server.complete(PROMPTS[0], engine=engine), answers[0])
        server.forget()

        def ask(number):
            return server.complete(PROMPTS[number // 2], engine=number % 2)

        with ThreadPoolExecutor(8) as clients:
            together = list(clients.map(ask, range(8)))
        assert [answer.cached for answer in together[:2]] == [2 * CHUNK] * 2
        for number, answer in enumerate(together):
            assert_close(answer, answers[number // 2])


@pytest.mark.parametrize("name", ["qwen3_moe", "pangu_ultra"])
def test_a_restored_prompt_gets_the_tokens_of_one_plain_rank(name, request, tmp_path):
    assert_serves(*request.getfixturevalue(name), tmp_path)


_AS_ON_A_GPU = """
def install():
    import vllm_all_gather
    from tokenferry.integrations.vllm._experts import prepare_finalize, support

    vllm_all_gather.apply_expert_map()
    support.needs_local_ids = lambda kernel: False

    def with_graphs(group, by_slot, graph_tokens, usual=prepare_finalize.Exchange, **options):
        return usual(group, by_slot, 16, **options)

    prepare_finalize.Exchange = with_graphs
"""


def test_tensor_parallelism_with_the_global_ids_and_fixed_shapes_of_a_gpu(pangu_ultra, tmp_path):
    """Four ranks, with sequence parallelism and shared experts."""
    variables = plug_in(tmp_path, "as_on_a_gpu", _AS_ON_A_GPU)
    variables["PYTHONPATH"] += f"{os.pathsep}{HERE}"
    assert_serves(*pangu_ultra, tmp_path, "--tensor-parallel-size=2", variables=variables)


def test_a_server_without_expert_parallelism_is_refused(tmp_path):
    model = vllm_models.qwen3_moe(tmp_path / "model")
    server = Server(model, tmp_path / "log", *USUAL, *SPREAD[::2], environment=PLUGIN)
    with pytest.raises(DidNotStart, match="cannot serve data parallelism without --enable"), server:
        pass


def test_the_layers_under_vllms_own_kernel_interface():
    """What no CPU server reaches: vllm_expert_layers.py says what."""
    paths = {"PYTHONPATH": os.pathsep.join([str(SUPPORT), str(HERE)])}
    command = [ENVIRONMENT / "bin/python", HERE / "vllm_expert_layers.py"]
    subprocess.run(command, env=os.environ | PLUGIN | paths, check=True, timeout=600)
