"""A forked child is refused its parent's objects, ends cleanly, and does the parent no harm."""

import subprocess
import sys

import pytest
from gloo_lines import without_gloo
from paths import SUPPORT

PROGRAM = """
import contextlib, os, signal, sys
import pytest, torch, torch.distributed as dist, tokenferry as tf
from tiered import Engine, prompt

folder = sys.argv[1]
torch.set_num_threads(1)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
peer = os.fork()
signal.alarm(100)
dist.init_process_group("gloo", init_method=f"file://{folder}/s", rank=int(not peer), world_size=2)
sizes = dict(num_experts=2, hidden=4, top_k=1, max_tokens=4, device="cpu")
groups = [tf.ExpertGroup(**sizes, **o) for o in ({}, {"static": True}, {"backend": "torch"})]
dist.barrier()
dist.destroy_process_group()  # A child would hang in its destructor.
tokens = torch.ones(1, 4).bfloat16(), torch.ones(1, 1).long(), torch.ones(1, 1)
handles = [group.dispatch(*tokens, wait=False) for group in groups]

def finish():
    for group, handle in zip(groups, handles):
        assert torch.equal(group.combine(handle.wait().x, handle.wait()), tokens[0])

if not peer:
    finish()
    sys.exit()

def refused(kind, call):
    with pytest.raises(tf.InvalidArgument, match=f"this {kind} belongs to the parent process"):
        call()

with contextlib.ExitStack() as stack:
    observer = stack.enter_context(tf.observe(f"{folder}/trace", metrics_port=0))
    stores = []
    for backend in ("native", "torch"):
        options = dict(disk=f"{folder}/{backend}", seal=False, quotas={"slow": tf.Quota(rate=1)})
        engine = stack.enter_context(Engine(backend=backend, **options))
        engine.save(prompt(0, 2), tenant="slow")
        hit = stack.enter_context(engine.store.lookup(prompt(0, 2), tenant="slow"))
        stores.append((engine, hit, engine.store.load(hit, range(4, 8))))
    for group in groups:
        stack.enter_context(group)

    if not (child := os.fork()):
        signal.alarm(60)
        refused("Observer", lambda: observer.metrics_port)
        for engine, hit, load in stores:
            store = engine.store
            for call in (
                lambda: store.save(range(8), range(2)), lambda: store.lookup(range(8)),
                lambda: store.load(hit, range(4)), lambda: store.rebind([]),
                lambda: store.flush(), lambda: store.reset(), lambda: store.stats(),
            ):
                refused("KVStore", call)
            for call in (load.wait, load.done, load.cancel, lambda: load.wait_layer(1)):
                refused("Transfer", call)
        for group, handle in zip(groups, handles):
            for call in (
                handle.wait, group.check, group.stats, group.expert_counts,
                lambda: group.dispatch(*tokens), lambda: group.apply(*tokens, lambda b: b.x),
            ):
                refused("ExpertGroup", call)
        with tf.observe(), Engine() as own:
            own.save(prompt(1, 2))
            assert own.restore(prompt(1, 2)) == 2
            refused("Hit", lambda: own.store.load(hit, range(4)))
        sys.exit()

    assert os.waitpid(child, 0)[1] == 0
    finish()
    assert os.waitpid(peer, 0)[1] == 0
    for engine, hit, load in stores:
        engine.save(prompt(1, 2))
        assert engine.store.flush() and engine.restore(prompt(1, 2)) == 2
print("ended")
"""


def test_a_child_is_refused_every_object_and_leaves_the_parents_with_blocks(tmp_path):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PROGRAM, tmp_path],
        cwd=SUPPORT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr, without_gloo(done.stdout)) == (0, "", ["ended"])


FORKS_DURING_A_FIRST_SAVE = """
import os, signal, sys, time, torch
from tiered import Engine, prompt

torch.set_num_threads(1)

def status_of(body, *arguments):
    if not (child := os.fork()):
        os._exit(body(*arguments))
    return int(os.waitpid(child, 0)[1] != 0)

def saves():
    signal.alarm(20)
    with Engine() as own:
        own.save(prompt(1, 2))
        return int(own.restore(prompt(1, 2)) != 2)

def forks_while_saving(microseconds):
    engine = Engine()
    engine.start_save(prompt(0, 1))
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass
    return status_of(saves)

# Each round's process has sealed nothing yet, so its worker is setting up as it forks.
sys.exit(any(status_of(forks_while_saving, delay) for delay in range(0, 900, 3)))
"""


@pytest.mark.slow
def test_a_child_forked_during_the_first_save_can_use_a_store_of_its_own():
    program = [sys.executable, "-W", "ignore", "-c", FORKS_DURING_A_FIRST_SAVE]
    assert subprocess.run(program, cwd=SUPPORT, check=False).returncode == 0
