"""Real `vllm serve` replicas on one cache server or one Redis."""

import contextlib
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
pytest.importorskip("openai")

import redis_server  # noqa: E402
import vllm_models  # noqa: E402
from cache_server import CacheServer  # noqa: E402
from in_process import run  # noqa: E402
from vllm_checks import CHUNK, PRECISE, assert_close, assert_restores, keygen, prompt  # noqa: E402
from vllm_server import Server, as_on_a_gpu, connector, fetch, free_port, plug_in  # noqa: E402

HANDOVERS = 200
# What vLLM's example proxies send to the prefill server.
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
PREFILL |= {"remote_block_ids": None, "remote_host": None, "remote_port": None}
# Writes the events that vLLM would send to a router.
EVENTS = """
def install():
    import msgspec
    from vllm.distributed.kv_events import NullEventPublisher

    def publish(self, batch):
        with open({path!r}, "ab") as file:
            file.writelines(msgspec.json.encode(event) + b"\\n" for event in batch.events)

    NullEventPublisher.publish = publish
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return vllm_models.llama(tmp_path_factory.mktemp("llama"))


def wait_until(condition):
    redis_server.wait_until(condition, seconds=120)


def hand_over(prefill, decode):
    """As vLLM's example proxies do, with no pause. Prints what the waits cost."""
    prompts = [prompt(1000 + n, CHUNK + 1 + n * 37 % (2 * CHUNK)) for n in range(HANDOVERS)]
    names = ["external_prefix_cache_hits_total", "tokenferry_handover_wait_seconds_sum"]
    before = [decode.metric(name) for name in names]
    prefill_seconds = []

    def one(tokens):
        body = {"model": "model", "prompt": tokens, "max_tokens": 1, "kv_transfer_params": PREFILL}
        start = time.monotonic()
        params = json.loads(prefill.call("/v1/completions", body=body))["kv_transfer_params"]
        prefill_seconds.append(time.monotonic() - start)
        return decode.complete(tokens, count=3, kv_transfer_params=params)

    answers = [one(tokens) for tokens in prompts[: HANDOVERS // 2]]
    alone = (decode.metric(names[1]) - before[1]) / len(answers)
    print(f"mean prefill {sum(prefill_seconds) / len(answers):.4f} s, mean wait {alone:.4f} s")
    with ThreadPoolExecutor(4) as threads:
        answers += threads.map(one, prompts[HANDOVERS // 2 :])
        # A salt makes the prefill server compute each prompt afresh, as a single engine.
        unsaved = {"cache_salt": "alone", "vllm_xargs": {"tokenferry_save": 0}}
        single = list(threads.map(lambda t: prefill.complete(t, count=3, **unsaved), prompts))
    for answer, wanted in zip(answers, single, strict=True):
        assert_close(answer, wanted)
    whole = sum(min(len(t) // CHUNK * CHUNK, (len(t) - 1) // 32 * 32) for t in prompts)
    assert decode.metric(names[0]) - before[0] == whole
    assert decode.metric("tokenferry_handovers_total", outcome="whole") == HANDOVERS
    assert decode.metric("tokenferry_loads_total", outcome="failed") == 0


@pytest.fixture(scope="class")
def host(llama, tmp_path_factory):
    """Two replicas. The first has its worker in the scheduler's process, and the second has not."""
    folder = tmp_path_factory.mktemp("host")
    tenants = ["default", "acme", "globex"]
    keys = folder / "keys"
    run("keys", "issue", keygen(folder / "admin"), keys, *(f"--tenant={t}" for t in tenants))
    (folder / "events").mkdir()
    publishing = plug_in(folder, "publishing", EVENTS.format(path=str(folder / "events/log")))
    ahead = as_on_a_gpu(folder)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(CacheServer("256MiB", disk=folder / "kv", disk_capacity="1GiB"))
        taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        options = {"cache": cache.socket, "key_file": keys, "handover_timeout": 60}
        options |= {"tenant_from": "vllm_xargs.customer", "tenants": tenants, "kv_events": True}
        arguments = [*PRECISE, "--block-size=32", *connector(**options)]
        arguments += ['--kv-events-config={"enable_kv_cache_events": true, "publisher": "null"}']
        host = SimpleNamespace(folder=folder, cache=cache, keys=keys, metrics_port=free_port())

        def start(name):
            host.replicas, host.audit_logs = [], [folder / f"{name}-{n}.audit" for n in range(2)]
            for n, (variables, port) in enumerate([(ahead, taken), ({}, host.metrics_port)]):
                variables = publishing | variables | {"TOKENFERRY_METRICS_PORT": str(port)}
                variables["TOKENFERRY_AUDIT_LOG"] = str(host.audit_logs[n])
                variables["TOKENFERRY_KEY_FILE"] = str(keys)
                log = folder / f"{name}-{n}.log"
                host.replicas += [
                    Server(llama, log, *arguments, environment=variables, drains=False)
                ]
                stack.callback(host.replicas[-1].stop)
            for replica in host.replicas:
                replica.wait_for("/health")

        host.start = start
        start("first")
        yield host


class TestTwoReplicas:
    """These run in order, and the last two stop the replicas."""

    def test_each_hits_on_the_others_prompt(self, host):
        for seed, (one, other) in enumerate([host.replicas, host.replicas[::-1]]):
            own = assert_restores(one, prompt(seed))
            assert other.complete(prompt(seed)) == own

    def test_figures_are_in_vllms_metrics_and_log(self, host):
        for replica in host.replicas:
            assert replica.metric("tokenferry_restored_tokens_total", tier="pool") == 8 * CHUNK
            assert replica.metric("prompt_tokens_cached_by_source_total", source="host") > 0
            assert replica.metric("tokenferry_restore_seconds_count") == 2
            assert replica.metric("tokenferry_capacity_bytes", tier="pool") == 2**28
            assert 0.9 * 2**30 < replica.metric("tokenferry_capacity_bytes", tier="disk") <= 2**30
            assert replica.metric("tokenferry_connected") == 1
            assert re.search(r"answered; the pool of .* tokens.* held 0", replica.log.read_text())
            wait_until(lambda r=replica: "Tokens restored from pool=" in r.log.read_text())

    def test_events_name_blocks_as_vllm_does(self, host):
        events = [json.loads(line) for line in (host.folder / "events/log").read_text().split()]

        def blocks(medium):
            stored = [e for e in events if e["type"] == "BlockStored" and e["medium"] == medium]
            return {
                (block, tuple(event["token_ids"][32 * n : 32 * n + 32]))
                for event in stored
                for n, block in enumerate(event["block_hashes"])
            }

        assert len({tokens for _, tokens in blocks("CPU")}) == 8 * CHUNK // 32
        assert blocks("CPU") <= blocks("GPU")

    def test_tenants_share_nothing_and_have_their_own_metrics(self, host):
        first, second = host.replicas
        for name in ("acme", "globex", "initech"):
            first.forget()
            assert first.complete(prompt(5), vllm_xargs={"customer": name}).cached == 0
            first.drain()
            second.forget()
            cached = second.complete(prompt(5), vllm_xargs={"customer": name}).cached
            assert cached == (0 if name == "initech" else 4 * CHUNK)
        wanted = f'tokenferry_hit_tokens_total{{tenant="acme"}} {4.0 * CHUNK}'
        wait_until(lambda: wanted in fetch(f"http://127.0.0.1:{host.metrics_port}", "GET"))
        assert "acme" not in second.call("/metrics", "GET")
        assert "goes on without them" in first.log.read_text()  # Its port was taken.

    def test_a_request_can_ask_not_to_be_saved(self, host):
        first, second = host.replicas
        first.complete(prompt(6), vllm_xargs={"tokenferry_save": False})
        first.drain()
        assert second.complete(prompt(6)).cached == 0

    def test_a_request_can_pin_its_prompt(self, host):
        first, second = host.replicas
        wait_until(lambda: host.cache.pool("leased_chunks") == 0)
        first.complete(prompt(9), vllm_xargs={"tokenferry_pin_seconds": 600})
        first.drain()
        second.complete(prompt(10))
        second.drain()
        wait_until(lambda: host.cache.pool("leased_chunks") == 4)  # Pinned chunks count as leased.

    def test_every_hand_over_is_whole(self, host):
        hand_over(*host.replicas)

    def test_they_serve_on_while_the_cache_server_is_killed(self, host):
        first, second = host.replicas
        own = assert_restores(first, prompt(7))
        host.cache.stop()
        for replica in host.replicas:
            replica.forget()
            answer = replica.complete(prompt(7))
            assert answer.cached == 0
            assert_close(answer, own)
        host.cache.start()
        for replica in host.replicas:
            wait_until(lambda r=replica: r.forget() or r.complete(prompt(0)).cached)
        wait_until(lambda: second.complete([1]) and second.metric("tokenferry_connected"))

    def test_a_prompt_outlives_both(self, host):
        own = assert_restores(host.replicas[0], prompt(8))
        for replica in host.replicas:
            replica.kill()
        host.start("second")
        for replica in host.replicas:
            assert replica.complete(prompt(8)) == own

    def test_a_plain_sigterm_leaves_audit_logs_that_verify(self, host):
        for replica, log in zip(host.replicas, host.audit_logs, strict=True):
            replica.stop()
            run("audit", "verify", log, "--key-file", host.keys)
            assert '"load"' in log.read_text()


def test_every_hand_over_through_redis_is_whole(llama, tmp_path):
    with contextlib.ExitStack() as stack:
        remote = stack.enter_context(redis_server.Server(tmp_path))
        options = {"capacity": "64MiB", "key_file": keygen(tmp_path / "keys")}
        options |= {"remote": f"{remote.url}?socket_timeout=10", "handover_timeout": 60}
        pair = []
        for role, variables in (("kv_producer", as_on_a_gpu(tmp_path)), ("kv_consumer", {})):
            arguments = [*PRECISE, "--block-size=32", *connector(role, **options)]
            pair.append(Server(llama, tmp_path / role, *arguments, environment=variables))
            stack.callback(pair[-1].stop)
        for server in pair:
            server.wait_for("/health")
            assert "the remote tier answered" in server.log.read_text()
        hand_over(*pair)
        assert pair[1].metric("tokenferry_restored_tokens_total", tier="pool") == 0
