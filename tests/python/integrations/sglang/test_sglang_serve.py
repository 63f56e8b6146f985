"""The linker in a real SGLang server.

A restore is compared with a hit of the same length in SGLang's own cache, which runs the same
kernels on the same bytes, so that even the log probabilities must be equal.
"""

import base64
import io
import json
import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("openai")

import redis_server  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from cache_server import CacheServer  # noqa: E402
from in_process import run  # noqa: E402
from paths import ROOT  # noqa: E402
from PIL import Image  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from sglang_server import Server, able_to_run, linker  # noqa: E402
from vllm_server import DidNotStart  # noqa: E402

sys.path.append(str(ROOT / "tests/python/integrations/vllm"))
import vllm_models  # noqa: E402

CHUNK = 256
SMALL = ["--max-total-tokens=3072", "--chunked-prefill-size=400", "--dtype=float32"]
PATIENT = {"prefetch_policy": "wait_complete"}  # So that no test depends on speed.


def prompt(seed, length=4 * CHUNK + 10):
    return random.Random(seed).choices(range(256), k=length)


def own_hit(server, tokens, cached=4 * CHUNK, **options):
    server.forget()
    assert server.complete(tokens, **options).cached == 0
    own = server.complete(tokens, **options)
    assert own.cached == cached
    return own


def overwrite(server):
    """A flush only frees the slots, and the next request would get the same ones, KV and all."""
    server.forget()
    server.complete(prompt(0, 5 * CHUNK), count=1)
    server.forget()


def assert_restores(server, tokens, cached=4 * CHUNK, **options):
    own = own_hit(server, tokens, cached, **options)
    overwrite(server)
    assert server.complete(tokens, **options) == own
    return own


def assert_close(answer, other):
    """For answers that were computed in different batches or pieces."""
    assert answer.tokens == other.tokens
    assert answer.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def damage(disk):
    """Within the third of the last four chunks, if there are eight."""
    (data,) = disk.rglob("tokenferry-data-*")
    with data.open("r+b") as file:
        file.seek(len(file.read().rstrip(b"\0")) * 13 // 16)
        file.write(bytes(64))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return vllm_models.llama(tmp_path_factory.mktemp("llama"))


class TestOneServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, llama, key_file, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        run(
            "keys", "issue", key_file, folder / "keys", *(f"--tenant={t}" for t in ("default", "a"))
        )
        options = {"key_file": folder / "keys", "tenant_from": "cache_salt"}
        arguments = linker(PATIENT, capacity="256MiB", **options)
        with Server(llama, folder / "log", *SMALL, *arguments) as server:
            yield server

    def test_a_prompt_of_several_steps_comes_back(self, server):
        assert_restores(server, prompt(1))

    def test_it_adds_to_a_prefix_that_sglang_holds(self, server):
        own = own_hit(server, prompt(2))
        overwrite(server)
        assert server.complete(prompt(2)[: CHUNK + 70], count=1).cached == CHUNK
        answer = server.complete(prompt(2))
        assert answer.cached == own.cached
        assert_close(answer, own)

    def test_the_next_turn_finds_what_was_generated(self, server):
        start = prompt(3, CHUNK - 10)
        turn = [*start, *server.complete(start, count=20).tokens, 1, 2, 3]
        own = server.complete(turn)
        overwrite(server)
        assert own.cached == CHUNK
        assert server.complete(turn) == own

    def test_tenants_and_extra_keys_keep_requests_apart(self, server):
        for scope in ({}, {"cache_salt": "a"}, {"extra_key": "a"}):
            assert_restores(server, prompt(4), **scope)

    def test_an_unknown_tenant_is_served_without_the_cache(self, server):
        first = server.complete(prompt(5), cache_salt="b")
        server.forget()
        assert server.complete(prompt(5), cache_salt="b") == first
        assert first.cached == 0

    def test_prompt_logprobs_are_computed(self, server):
        assert_restores(server, prompt(6))
        server.forget()
        assert server.complete(prompt(6), logprob_start_len=0).cached == 0

    def test_requests_that_do_not_fit_together_evict_each_other_and_come_back(self, server):
        prompts = [prompt(seed, 3 * CHUNK + 10) for seed in range(10, 18)]
        with ThreadPoolExecutor(8) as clients:
            first = list(clients.map(server.complete, prompts))
            second = list(clients.map(server.complete, prompts))
        third = list(map(server.complete, prompts))
        for computed, crowded, alone in zip(first, second, third, strict=True):
            assert_close(crowded, computed)
            assert_close(alone, computed)
            assert (computed.cached, alone.cached) == (0, 3 * CHUNK)

    def test_new_weights_never_get_the_old_kv(self, server, llama, tmp_path):
        old = assert_restores(server, prompt(7))
        trained = shutil.copytree(llama, tmp_path / "trained")
        weights = load_file(llama / "model.safetensors")
        save_file({n: w * 1.5 for n, w in weights.items()}, trained / "model.safetensors")
        server.relink()
        assert assert_restores(server, prompt(7)) == old  # The new linker has an empty pool.
        server.forget()
        server.call("/update_weights_from_disk", body={"model_path": str(trained)})
        assert assert_restores(server, prompt(7)).logprobs != old.logprobs


def test_after_a_restart_the_disk_is_read_and_damage_is_recomputed(llama, key_file, tmp_path):
    tier = linker(PATIENT, capacity="64MiB", disk=tmp_path / "kv", key_file=key_file)
    with Server(llama, tmp_path / "first", *SMALL, *tier) as server:
        own = {seed: own_hit(server, prompt(seed)) for seed in (1, 2)}
    damage(tmp_path / "kv")
    moved = shutil.copytree(llama, tmp_path / "model")
    with Server(moved, tmp_path / "second", *SMALL, *tier) as server:
        assert server.complete(prompt(1)) == own[1]
        computed = server.complete(prompt(2))
        assert computed.cached == 0
        assert_close(computed, own[2])
        assert "a load failed" in server.log.read_text()
        server.forget()
        assert server.complete(prompt(2)) == own[2]


def test_a_key_file_that_lacks_a_tenant_stops_the_start(llama, key_file, tmp_path):
    run("keys", "issue", key_file, tmp_path / "keys", "--tenant=a")
    arguments = linker(
        capacity="64MiB", key_file=tmp_path / "keys", tenant_from="cache_salt", tenants=["a", "b"]
    )
    with pytest.raises(DidNotStart, match="no keys for the tenant 'b'"):
        Server(llama, tmp_path / "log", *SMALL, *arguments).__enter__()


def test_two_ranks_restore_what_both_have_through_a_remote_tier(llama, key_file, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    bound = {"SGLANG_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}"}
    bound["SGLANG_NCCL_SO_PATH"] = str(tmp_path / "none")  # Or it would start NCCL on the CPU.
    with redis_server.Server(tmp_path) as remote:
        tier = linker(PATIENT, capacity="64MiB", remote=remote.url, key_file=key_file)
        arguments = [*SMALL, "--tp-size=2", "--disable-custom-all-reduce", *tier]
        with Server(llama, tmp_path / "log", *arguments, environment=bound) as server:
            server.complete(prompt(1)[: 3 * CHUNK], count=1)
            redis_server.wait_until(lambda: remote.admin.dbsize() == 6)
            shorter = set(remote.admin.keys())
            server.complete(prompt(1))
            own = server.complete(prompt(1))
            redis_server.wait_until(lambda: remote.admin.dbsize() == 8)
            last = set(remote.admin.keys()) - shorter
            overwrite(server)
            server.relink()
            assert server.complete(prompt(1)) == own
            server.relink()
            remote.admin.delete(last.pop())  # One rank now lacks the last chunk.
            answer = server.complete(prompt(1))
            assert "tokenferry: shard 1 of 2" in server.log.read_text()
    assert (own.cached, answer.cached) == (4 * CHUNK, 3 * CHUNK)
    assert_close(answer, own)


def test_mla_comes_back(tmp_path):
    model = vllm_models.mla(tmp_path / "mla")
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}  # The CPU has no other kind.
    rope["original_max_position_embeddings"] = 1024
    settings = json.loads((model / "config.json").read_text())
    settings |= {"rope_parameters": rope, "moe_layer_freq": 1}
    (model / "config.json").write_text(json.dumps(settings))
    arguments = [*SMALL, "--dtype=bfloat16", *linker(PATIENT, capacity="64MiB")]
    variables = able_to_run("mla", tmp_path)
    with Server(model, tmp_path / "log", *arguments, environment=variables) as server:
        assert_restores(server, prompt(1))


def test_adapters_are_told_apart(llama, tmp_path):
    def write(seed):
        """SGLang ignores an adapter's keys and values unless it also has queries."""
        folder = vllm_models.adapter(tmp_path / "adapter", seed)
        weights = load_file(folder / "adapter_model.safetensors")
        for name in [name for name in weights if "k_proj" in name]:
            shape = (8, 128) if "lora_A" in name else (128, 8)
            weights[name.replace("k_proj", "q_proj")] = torch.zeros(shape)
        save_file(weights, folder / "adapter_model.safetensors")
        settings = folder / "adapter_config.json"
        settings.write_text(settings.read_text().replace('"k_proj"', '"q_proj", "k_proj"'))
        return folder

    adapter = write(1)
    arguments = [*SMALL, "--lora-backend=torch_native", "--lora-paths", f"tuned={adapter}"]
    arguments += linker(PATIENT, capacity="64MiB")
    variables = able_to_run("lora", tmp_path)
    with Server(llama, tmp_path / "log", *arguments, environment=variables) as server:
        answers = [assert_restores(server, prompt(1), lora_path=name) for name in (None, "tuned")]
        server.call("/unload_lora_adapter", body={"lora_name": "tuned"})
        write(2)
        server.call("/load_lora_adapter", body={"lora_name": "tuned", "lora_path": str(adapter)})
        answers.append(assert_restores(server, prompt(1), lora_path="tuned"))
    assert len({tuple(answer.logprobs) for answer in answers}) == 3


def test_images_are_told_apart(tmp_path):
    def image(colour):
        picture = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(picture, "PNG")
        return {
            "image_data": "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        }

    model = vllm_models.llava(tmp_path / "llava")
    tokens = [*prompt(1, 10), 256, *prompt(2, 2 * CHUNK - vllm_models.IMAGE_TOKENS)]
    arguments = linker(PATIENT, capacity="64MiB", tenant_from="cache_salt", tenants=["a"])
    with Server(model, tmp_path / "log", *SMALL, *arguments) as server:
        red, blue = (
            assert_restores(server, tokens, 2 * CHUNK, cache_salt="a", **image(colour))
            for colour in ("red", "blue")
        )
    assert red.logprobs != blue.logprobs


def test_windowed_layers_resume_where_a_sequence_has_ended(tmp_path):
    def cached(tokens):
        """Checks the answer against transformers."""
        answer = server.complete(tokens, count=4)
        logits = reference(torch.tensor([tokens + answer.tokens])).logits[0, len(tokens) - 1 : -1]
        wanted = logits.log_softmax(-1)[range(4), answer.tokens].tolist()
        assert answer.logprobs == pytest.approx(wanted, abs=1e-3)
        return answer.cached

    model = vllm_models.gemma(tmp_path / "windowed", window=128)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    arguments = [*SMALL, *linker(PATIENT, capacity="64MiB")]
    variables = able_to_run("windows", tmp_path)
    with Server(model, tmp_path / "log", *arguments, environment=variables) as server:
        start = prompt(1, 1000)
        turn = [*start, *assert_restores(server, start, 992, count=40).tokens, 1, 2, 3]
        overwrite(server)
        assert cached(turn) == 1024
        overwrite(server)
        assert [cached(start), cached(turn)] == [992, 1040]  # The second adds less than a window.
        overwrite(server)
        assert cached([*start[:600], *prompt(2, 100)]) == 400  # The end of a step of the prefill.


def test_a_restarted_server_reads_from_the_cache_server_and_outlives_it(llama, key_file, tmp_path):
    with CacheServer("64MiB") as cache:
        arguments = [*SMALL, *linker(PATIENT, cache=cache.socket, key_file=key_file)]
        with Server(llama, tmp_path / "first", *arguments) as server:
            own = {seed: own_hit(server, prompt(seed)) for seed in (1, 2)}
            server.forget()
            os.killpg(server.session, signal.SIGKILL)
        with Server(llama, tmp_path / "second", *arguments) as server:
            assert server.complete(prompt(1)) == own[1]
            cache.stop()
            missed = server.complete(prompt(2))
    assert missed.cached == 0
    assert_close(missed, own[2])
