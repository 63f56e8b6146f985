"""Models with windows and recurrent states in a real `vllm serve`, with its hybrid manager on."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
pytest.importorskip("openai")

import vllm_models  # noqa: E402
from vllm_checks import CHUNK, SMALL, assert_restores, keygen, prompt  # noqa: E402
from vllm_server import Server, as_on_a_gpu, connector, plug_in  # noqa: E402

BF16 = [*SMALL, "--dtype=bfloat16"]
# Each model's arguments. It has blocks for one longest request, and little more.
MODELS = {
    "gated_delta_net": ["--max-num-batched-tokens=512", "--num-gpu-blocks-override=16"],
    "mamba2": [
        "--max-num-batched-tokens=136",
        "--num-gpu-blocks-override=16",
        "--mamba-ssm-cache-dtype=float32",
    ],
    "gemma": ["--max-num-batched-tokens=256", "--num-gpu-blocks-override=60"],
    "gpt_oss": ["--max-num-batched-tokens=256", "--num-gpu-blocks-override=26"],
    "llama4": ["--max-num-batched-tokens=256", "--num-gpu-blocks-override=28"],
}

# While a file named "spoil" lies beside it, it zeroes each window and state that has been loaded.
SPOILER = """
def install():
    from pathlib import Path
    from tokenferry.integrations.vllm._worker import Worker

    def load(worker, load, *rest, usual=Worker._load):
        usual(worker, load, *rest)
        if Path(__file__).with_name("spoil").exists():
            loading, pages = worker._loads[load.request], worker._pages
            loading.transfer.wait()
            for group, ids in zip(pages.layout.groups, loading.pages):
                for name in () if group.full else group.layers:
                    pages.layers[pages.index[name]][0][ids] = 0

    Worker._load = load
"""


def assert_follows(server, tokens, answer):
    """Each token is as likely as a computation of the whole text finds it. Unlike a comparison of
    two answers, this bears the rounding of BF16 in other batches."""
    response = server.client.completions.create(
        model="model", prompt=tokens + answer.tokens, max_tokens=1, echo=True, logprobs=0
    )
    computed = response.choices[0].logprobs.token_logprobs[len(tokens) : -1]
    assert np.abs(np.subtract(answer.logprobs, computed)).mean() < 0.05


def check_the_next_turn(server):
    start = prompt(4, CHUNK - 10)
    turn = [*start, *server.complete(start, count=CHUNK + 20).tokens, 1, 2, 3]
    server.forget()
    answer = server.complete(turn)
    assert answer.cached == 2 * CHUNK
    assert_follows(server, turn, answer)


def check_a_shared_prefix(server, at_once):
    """A whole attention chunk is saved, and serves each bound within it `at_once`."""
    for seed, cached in ((6, 0), (7, 2 * CHUNK * at_once), (8, 2 * CHUNK)):
        tokens = prompt(5, 2 * CHUNK + 5) + prompt(seed, 2 * CHUNK)
        server.forget()
        answer = server.complete(tokens)
        assert answer.cached == cached
    assert_follows(server, tokens, answer)


def check_preemption(server):
    prompts = [prompt(seed, CHUNK + 20) for seed in range(10, 17)]
    before = server.metric("num_preemptions_total")
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(lambda tokens: server.complete(tokens, count=300), prompts))
    assert server.metric("num_preemptions_total") > before
    for tokens, answer in zip(prompts, answers, strict=True):
        assert_follows(server, tokens, answer)


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_comes_back_once_dropped_and_after_a_restart(name, tmp_path):
    model = getattr(vllm_models, name)(tmp_path / "model")
    tier = {"capacity": "128MiB", "disk": tmp_path / "kv", "key_file": keygen(tmp_path / "keys")}
    arguments = [*BF16, *MODELS[name]]
    variables = plug_in(tmp_path, "spoiler", SPOILER)
    with Server(
        model, tmp_path / "log", *arguments, *connector(**tier), environment=variables
    ) as server:
        own = {seed: assert_restores(server, prompt(seed)) for seed in (1, 2, 3)}
        server.forget()
        (tmp_path / "spoil").touch()
        assert server.complete(prompt(1)).tokens != own[1].tokens
        (tmp_path / "spoil").unlink()
        check_the_next_turn(server)
        check_a_shared_prefix(server, at_once=name == "llama4")
        check_preemption(server)
        server.drain()
        assert "failed" not in server.log.read_text().partition("tokenferry: shard")[2]

    arguments += connector(layerwise=True, **tier)
    with Server(model, tmp_path / "again", *arguments, environment=as_on_a_gpu(tmp_path)) as server:
        assert server.complete(prompt(1)) == own[1]
        check_preemption(server)
        for data in (tmp_path / "kv").rglob("tokenferry-data-*"):
            with data.open("r+b") as file:
                used = len(file.read().rstrip(b"\0"))
                file.seek(0)
                file.write(bytes(used))
        with ThreadPoolExecutor(3) as threads:
            answers = list(threads.map(server.complete, [prompt(2)] * 3))
        assert "a load failed" in server.log.read_text()
        for answer in answers:
            assert_follows(server, prompt(2), answer)


def test_each_rank_restores_its_own_state(tmp_path):
    model = vllm_models.gated_delta_net(tmp_path / "model")
    arguments = [*BF16, "--tensor-parallel-size=2", *connector(capacity="64MiB")]
    with Server(model, tmp_path / "log", *arguments) as server:
        own = assert_restores(server, prompt(1))
        server.forget()
        server.complete(prompt(2, 2000))
        assert server.complete(prompt(1)) == own
        assert "tokenferry: shard 1 of 2" in server.log.read_text()


def test_drafts_leave_nothing_wrong_in_the_store(tmp_path):
    """vLLM's CPU build cannot speculate with a recurrent model."""
    model = vllm_models.gemma(tmp_path / "model")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    drafts["prompt_lookup_max"] = 2
    arguments = [*BF16, f"--speculative-config={json.dumps(drafts)}", *connector(capacity="64MiB")]
    with Server(model, tmp_path / "log", *arguments) as server:
        assert_restores(server, prompt(1))
        turn = [*prompt(2), *server.complete(prompt(2), count=CHUNK).tokens, 1, 2, 3]
        server.forget()
        answer = server.complete(turn)
        assert answer.cached == 5 * CHUNK
        assert_follows(server, turn, answer)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
