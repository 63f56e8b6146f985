"""`doctor`, `report` and `replay` beside a real `vllm serve`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
pytest.importorskip("openai")

import vllm_models  # noqa: E402
from in_process import answer  # noqa: E402
from openai_logs import BODIES, write_tokenizer  # noqa: E402
from vllm_checks import CHUNK, PRECISE, keygen, prompt  # noqa: E402
from vllm_server import ENVIRONMENT, Server, connector  # noqa: E402

from tokenferry.planning.chat_prompts import Prompts  # noqa: E402


def doctor(folder, config, *options):
    command = [ENVIRONMENT / "bin/python", "-m", "tokenferry", "doctor", "--json", *options]
    done = subprocess.run([*command, "--config", config], cwd=folder, capture_output=True)
    assert done.stdout, done.stderr
    return done.returncode, {one["subject"]: one for one in json.loads(done.stdout)["setup"]}


def test_doctor_imports_the_real_frameworks(tmp_path):
    _, config = connector(capacity="64MiB", disk="kv", key_file=keygen(tmp_path / "keys"))
    status, said = doctor(tmp_path, config, "--no-benchmark")
    assert (status, {one["result"] for one in said.values()}) == (0, {"passed"}), said
    assert all("imports" in said[name]["detail"] for name in ("vllm", "sglang", "transformers"))
    status, said = doctor(tmp_path, config[:-1] + ', "kv_rolle": 1}', "--no-benchmark")
    assert (status, "kv_rolle" in said["vllm"]["detail"]) == (1, True), said


def test_report_and_replay_agree_with_the_server(tmp_path):
    write_tokenizer(model := vllm_models.llama(tmp_path / "model"))
    arguments = [*PRECISE, "--block-size=32", "--num-gpu-blocks-override=80"]
    arguments += connector(capacity="256MiB")
    variables = {"TOKENFERRY_TRACE": str(tmp_path / "trace.json")}
    with Server(model, tmp_path / "log", *arguments, environment=variables) as server:

        def send(body):
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            body = body | {"model": "model", "max_tokens": 1, "return_token_ids": True}
            reply = json.loads(server.call(path, body=body))
            return reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]

        prompts = Prompts(str(model), 1)
        assert [prompts.of(body)[0].tolist() for body in BODIES] == list(map(send, BODIES))

        log = [
            {"messages": [{"role": "user", "content": "ab" * size}], "cache_salt": salt}
            for size, salt in [(200, "a"), (300, "a"), (300, "b"), (600, "a"), (450, "b")]
        ]
        for body in log:
            send(body)
            server.drain()
            server.forget()
        (tmp_path / "log.json").write_text(json.dumps(log))
        replayed = answer("replay", tmp_path / "log.json", "--model", model, "--json")
        predicted = replayed["capacities"][-1]["tokenferry"]["hit_tokens"]
        assert predicted == server.metric("external_prefix_cache_hits_total") == 5 * CHUNK

        # Hits in vLLM's own cache, in ours and in both, a request for neither, and preemptions.
        for length in (4 * CHUNK + 20, 4 * CHUNK + 20, 0, CHUNK + 70, 4 * CHUNK + 20):
            server.complete(prompt(1, length)) if length else server.forget()
        server.complete(prompt(1), prompt_logprobs=0)
        with ThreadPoolExecutor(4) as threads:
            crowd = [prompt(seed, 2 * CHUNK + 50) for seed in range(10, 14)]
            list(threads.map(lambda tokens: server.complete(tokens, count=200), crowd))
        assert server.metric("num_preemptions_total") > 0
        server.drain()
        names = [f"{w}prefix_cache_{n}" for w in ("", "external_") for n in ("queries", "hits")]
        counters = {name: server.metric(f"{name}_total") for name in names}
        totals = server.metric("request_success_total"), server.metric("prompt_tokens_total")
    serving = answer("report", tmp_path / "trace.json", "--json")["serving"]
    assert serving["vllm"] == counters
    assert (serving["requests"], serving["prompt_tokens"]) == totals
    assert serving["tokens"]["pool"] == counters["external_prefix_cache_hits"]
    assert serving["tokens"]["engine"] == counters["prefix_cache_hits"] > 0
    assert serving["prefill_rate_measured"]
