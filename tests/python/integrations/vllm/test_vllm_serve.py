"""The connector in a real `vllm serve`, through the OpenAI client.

A restore is compared with a hit of the same length in vLLM's own cache, which runs the same kernels
on the same bytes, so that even the log probabilities must be equal.
"""

import base64
import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

# The client warns of the completions endpoint, which alone takes token ids.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
openai = pytest.importorskip("openai")

import redis_server  # noqa: E402
import vllm_models  # noqa: E402
from PIL import Image  # noqa: E402
from vllm_checks import CHUNK, PRECISE, SMALL, assert_close, assert_restores, keygen, prompt  # noqa: E402
from vllm_server import DidNotStart, Server, as_on_a_gpu, cached_tokens, connector  # noqa: E402


def damage(disk):
    """Within the third chunk of the second prompt."""
    (data,) = disk.rglob("tokenferry-data-*")
    with data.open("r+b") as file:
        file.seek(len(file.read().rstrip(b"\0")) * 13 // 16)
        file.write(bytes(64))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return vllm_models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    return keygen(tmp_path_factory.mktemp("keys") / "keys")


@pytest.fixture(scope="class", params=[False, True], ids=["as_on_a_cpu", "as_on_a_gpu"])
def server(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    arguments = [*PRECISE, "--max-num-batched-tokens=384", "--block-size=32"]
    arguments += ["--num-gpu-blocks-override=80", *connector(capacity="256MiB")]
    variables = as_on_a_gpu(folder) if request.param else {}
    with Server(llama, folder / "log", *arguments, environment=variables) as server:
        assert server.schedules_ahead() == request.param
        yield server


class TestOneEngine:
    def test_a_prompt_of_several_steps_comes_back(self, server):
        before = server.metric("external_prefix_cache_hits_total")
        assert_restores(server, prompt(1))
        assert server.metric("external_prefix_cache_hits_total") - before == 4 * CHUNK

    def test_a_hit_on_the_whole_prompt_leaves_the_last_block(self, server):
        assert_restores(server, prompt(2, 4 * CHUNK), cached=4 * CHUNK - 32)

    def test_it_adds_to_a_prefix_that_vllm_holds(self, server):
        own = assert_restores(server, prompt(3))
        server.forget()
        assert server.complete(prompt(3)[: CHUNK + 70], count=1).cached == CHUNK
        before = server.metric("external_prefix_cache_hits_total")
        answer = server.complete(prompt(3))
        assert server.metric("external_prefix_cache_hits_total") - before == 3 * CHUNK - 64
        assert answer.cached == own.cached
        assert_close(answer, own)

    def test_the_next_turn_finds_what_was_generated(self, server):
        start = prompt(4, CHUNK - 10)
        turn = [*start, *server.complete(start, count=CHUNK + 20).tokens, 1, 2, 3]
        own = server.complete(turn)
        server.forget()
        assert own.cached == 2 * CHUNK
        assert server.complete(turn) == own

    def test_salts_keep_requests_apart(self, server):
        for salt in ({}, {"cache_salt": "one"}, {"cache_salt": "two"}):
            assert_restores(server, prompt(5), **salt)

    def test_prompt_logprobs_are_computed(self, server):
        assert_restores(server, prompt(6))
        server.forget()
        assert server.complete(prompt(6), prompt_logprobs=0).cached == 0

    def test_preempted_requests_resume_from_the_store(self, server):
        prompts = [prompt(seed, 2 * CHUNK + 50) for seed in range(10, 14)]
        alone = [server.complete(tokens, count=200, cache_salt="alone") for tokens in prompts]
        before = server.metric("num_preemptions_total")
        with ThreadPoolExecutor(len(prompts)) as threads:
            together = list(threads.map(lambda tokens: server.complete(tokens, count=200), prompts))
        assert server.metric("num_preemptions_total") > before
        server.forget()
        for tokens, answer, wanted in zip(prompts, together, alone, strict=True):
            assert_close(answer, wanted)
            again = server.complete(tokens, count=200)
            assert again.cached == 2 * CHUNK
            assert_close(again, wanted)

    def test_aborts_leak_no_block(self, server):
        own = assert_restores(server, prompt(7))
        for attempt in range(20):
            server.forget()
            hasty = server.client.with_options(timeout=0.002 * (attempt + 1))
            with suppress(openai.APITimeoutError):
                hasty.completions.create(model="model", prompt=prompt(7), max_tokens=500)
        time.sleep(0.5)
        server.forget()
        assert server.complete(prompt(7)) == own

    def test_a_reset_forgets(self, server):
        assert_restores(server, prompt(8))
        server.forget(external=True)
        assert_restores(server, prompt(8))


@pytest.fixture(scope="module")
def saved(llama, key_file, tmp_path_factory):
    """The folder of a server that has ended, and its answers after hits in its own cache."""
    folder = tmp_path_factory.mktemp("saved")
    tier = connector(capacity="64MiB", disk=folder / "kv", key_file=key_file)
    with Server(llama, folder / "log", *PRECISE, *tier) as server:
        return folder / "kv", {seed: assert_restores(server, prompt(seed)) for seed in (1, 2)}


@pytest.mark.parametrize("ahead", [False, True], ids=["as_on_a_cpu", "as_on_a_gpu"])
@pytest.mark.parametrize("layerwise", [False, True], ids=["background", "layerwise"])
def test_after_a_restart_the_disk_is_read_and_damage_is_recomputed(
    llama, key_file, saved, tmp_path, layerwise, ahead
):
    disk, own = shutil.copytree(saved[0], tmp_path / "kv"), saved[1]
    moved = shutil.copytree(llama, tmp_path / "model")
    tier = connector(capacity="64MiB", disk=disk, key_file=key_file, layerwise=layerwise)
    variables = as_on_a_gpu(tmp_path) if ahead else {}
    log = tmp_path / "log"
    with Server(moved, log, *PRECISE, *tier, environment=variables) as server:
        assert server.complete(prompt(1)) == own[1]

        damage(disk)
        assert_close(server.complete(prompt(2)), own[2])
        assert "a load failed" in log.read_text()
        assert_close(server.complete(prompt(2)), own[2])  # From vLLM's own cache.
        server.forget()
        again = server.complete(prompt(2))
        assert again.cached == 4 * CHUNK
        assert_close(again, own[2])


def test_a_second_server_reads_through_a_remote_tier_and_outlives_it(llama, key_file, tmp_path):
    def start(role):
        tier = connector(role, capacity="64MiB", remote="$KV_URL", key_file=key_file)
        return Server(llama, tmp_path / role, *SMALL, *tier, environment={"KV_URL": remote.url})

    with (
        redis_server.Server(tmp_path) as remote,
        start("kv_producer") as first,
        start("kv_consumer") as second,
    ):
        own = {}
        for seed in (1, 2):
            assert first.complete(prompt(seed)).cached == 0
            own[seed] = first.complete(prompt(seed))
        redis_server.wait_until(lambda: remote.admin.dbsize() >= 8)
        assert own[1].cached == 4 * CHUNK
        assert second.complete(prompt(1)) == own[1]

        remote.stop()
        for server in (first, second):
            assert server.complete(prompt(3)).cached == 0
        missed = second.complete(prompt(2), count=1)
    assert (missed.cached, missed.tokens) == (0, own[2].tokens[:1])


def test_adapters_are_told_apart_by_their_weights(llama, tmp_path):
    arguments = [*SMALL, "--enable-lora", *connector(capacity="64MiB")]
    loading = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(llama, tmp_path / "log", *arguments, environment=loading) as server:
        answers = [assert_restores(server, prompt(1))]
        named = {"lora_name": "tuned", "lora_path": str(tmp_path / "adapter")}
        for seed in (1, 2):
            vllm_models.adapter(tmp_path / "adapter", seed)
            server.call("/v1/load_lora_adapter", body=named)
            answers.append(assert_restores(server, prompt(1), model="tuned"))
            server.call("/v1/unload_lora_adapter", body=named)
            server.forget()
    assert len({tuple(answer.logprobs) for answer in answers}) == 3


def test_an_image_is_keyed_at_its_position(tmp_path):
    def ask(colour):
        picture = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(picture, "PNG")
        url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        content = [
            {"type": "text", "text": "a" * (CHUNK + 10)},
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "b" * (2 * CHUNK - vllm_models.IMAGE_TOKENS)},
        ]
        response = server.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": content}],
            max_tokens=4,
            temperature=0,
            logprobs=True,
        )
        return cached_tokens(response), [t.logprob for t in response.choices[0].logprobs.content]

    model = vllm_models.llava(tmp_path / "llava")
    with Server(model, tmp_path / "log", *SMALL, *connector(capacity="64MiB")) as server:
        assert ask("red")[0] == 0
        own = ask("red")
        server.forget()
        assert ask("red") == own
        server.forget()
        other = ask("blue")
    assert (own[0], other[0]) == (3 * CHUNK, CHUNK)
    assert own[1] != other[1]


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_each_rank_restores_its_own_part(llama, tmp_path, split):
    # On a CPU, vLLM sets its pipeline up only while it compiles the model.
    compiled = ["--no-enforce-eager"] * (split == "pipeline")
    arguments = [*SMALL, *compiled, f"--{split}-parallel-size=2", *connector(capacity="64MiB")]
    with Server(llama, tmp_path / "log", *arguments) as server:
        assert_restores(server, prompt(1))
        assert "tokenferry: shard 1 of 2" in server.log.read_text()


def test_mla_is_stored_once(tmp_path):
    model = vllm_models.mla(tmp_path / "mla")
    arguments = [*SMALL, "--tensor-parallel-size=2", *connector(capacity="64MiB")]
    with Server(model, tmp_path / "log", *arguments) as server:
        # vLLM has no prefix cache for MLA on a CPU, so the reference is the computation.
        computed = server.complete(prompt(1, 4 * CHUNK + 1), count=1)
        server.complete(prompt(2, 2000), count=1)  # Overwrites the blocks on both ranks.
        restored = server.complete(prompt(1, 4 * CHUNK + 1), count=1)
        assert server.log.read_text().count("tokenferry: shard") == 1
    assert (computed.cached, restored.cached) == (0, 4 * CHUNK)
    assert restored.tokens == computed.tokens
    assert restored.logprobs == pytest.approx(computed.logprobs, abs=0.05)


def test_windowed_layers_are_served_with_the_hybrid_manager_off(tmp_path):
    model = vllm_models.gemma(tmp_path / "gemma")
    arguments = [*SMALL, "--disable-hybrid-kv-cache-manager", *connector(capacity="64MiB")]
    with Server(model, tmp_path / "log", *arguments) as server:
        assert_restores(server, prompt(1))
        server.forget()
        assert server.complete(prompt(1)[: 2 * CHUNK + 1]).cached == 2 * CHUNK


def test_data_parallel_engines_each_keep_a_store(llama, key_file, tmp_path):
    tier = connector(capacity="64MiB", disk=tmp_path / "kv", key_file=key_file)
    with Server(llama, tmp_path / "log", *SMALL, "--data-parallel-size=2", *tier) as server:
        for engine in (0, 1):
            assert_restores(server, prompt(1), engine=engine)
    assert sorted(path.name for path in (tmp_path / "kv").iterdir()) == ["engine-0", "engine-1"]


def test_a_multi_connector_recomputes_a_failed_load_or_is_refused(llama, key_file, saved, tmp_path):
    disk, own = shutil.copytree(saved[0], tmp_path / "kv"), saved[1]
    inner = [
        connector("kv_producer", capacity="16MiB"),
        connector(capacity="64MiB", disk=disk, key_file=key_file),
    ]

    def start(**policy):
        extra = {"connectors": [json.loads(text) for _, text in inner]}
        outer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config = json.dumps(outer | {"kv_connector_extra_config": extra} | policy)
        return Server(llama, tmp_path / "log", *PRECISE, f"--kv-transfer-config={config}")

    with pytest.raises(DidNotStart, match="a failed load would fail its request"):
        start().__enter__()
    with start(kv_load_failure_policy="recompute") as server:
        assert server.complete(prompt(1)) == own[1]
        damage(disk)
        assert_close(server.complete(prompt(2)), own[2])
        assert "a load failed" in server.log.read_text()
        assert server.metric("tokenferry_restored_tokens_total", tier="disk") == 4 * CHUNK
        assert server.metric("tokenferry_loads_total", outcome="failed") == 1
