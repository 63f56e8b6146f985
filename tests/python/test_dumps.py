"""What a core dump of a process would hold, and what could be swapped out."""

import os
import pickle
import re
import resource
import struct
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hosts import either_transport
from in_process import run
from key_files import hkdf, keys_of, listed_keys, setting
from ranks import run_ranks
from tiered import Engine, prompt

from tokenferry import Credentials, ExpertGroup, _native, observe
from tokenferry.experts import _Setup

POOL = "/memfd:tokenferry"

pytestmark = pytest.mark.skipif(
    0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 8 << 20, reason="needs ulimit -l 8192"
)


class Mapping(NamedTuple):
    name: str
    flags: list[str]
    content: bytes


def examine(question):
    """Returns `question(mappings)` for all that this process has written. A child asks it, so that
    the keys that it looks for are never in this one.
    """
    reader, writer = os.pipe()
    pattern = r"^(\w+)-(\w+) rw\S+ \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Rss: +(\d+)(?:.*\n)*?VmFlags:(.*)"
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        listed = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
        if (child := os.fork()) == 0:
            try:
                mappings = [
                    Mapping(name, flags.split(), os.pread(memory.fileno(), stop - start, start))
                    for first, last, name, resident, flags in listed
                    for start, stop in [(int(first, 16), int(last, 16))]
                    if resident != "0" and not name.startswith("/dev/nvidia")
                ]
                os.write(writer, pickle.dumps(question(mappings)))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(answer)


def places(mappings, secrets):
    """Where the second half of each secret lies, since `free` overwrites the first."""
    found = {}
    for mapping in mappings:
        kind = (
            "dumped" if "dd" not in mapping.flags else "locked" if "lo" in mapping.flags else "not"
        )
        for name, secret in secrets.items():
            if secret[len(secret) // 2 :] in mapping.content:
                found.setdefault(name, set()).add(kind)
    return found


def seal_contexts(mappings):
    """The keys in seal contexts, which lie at multiples of 16 and start as a sealed record does."""
    return {
        mapping.content[at + 112 : at + 144]
        for mapping in mappings
        if "dd" in mapping.flags and not mapping.name
        for found in re.finditer(rb"\x02[\0\1]\x02\0\0\0\0\0.{8}\0{32}", mapping.content, re.DOTALL)
        if (at := found.start()) % 16 == 0
    }


def look_at_a_store(rank, folder):
    admin, worker = folder / "admin", folder / "worker"
    _native.generate_key_file(bytes(admin))
    _native.rotate_keys(bytes(admin), None)
    _native.issue_key_file(bytes(admin), bytes(worker), ["ann"])
    observer = observe(audit_log=folder / "log", key_file=admin)
    # Large enough that helper threads seal and open too.
    engine = Engine(key_file=admin, pool=24, pages=40, layers=1, width=4096, disk=folder / "kv")
    engine.save(prompt(0, 20), tenant="ann")
    assert engine.restore(prompt(0, 20), tenant="ann") == 20
    engine.store.flush()

    def question(mappings):
        (pool,) = (mapping for mapping in mappings if mapping.name.startswith(POOL))
        key_id, salt = struct.unpack_from("<I8x32s", pool.content, 4)
        own = keys_of(admin, "ann")
        ring = dict(
            enumerate(sorted({*listed_keys(admin), bytes.fromhex(setting(admin, "audit"))}))
        )
        secrets = {f"ring {n}": key for n, key in ring.items()}
        secrets |= {f"tenant {n}": key for n, key in own.items()}
        secrets |= {f"{name} as text": key.hex().encode() for name, key in secrets.items()}
        secrets["writer"] = hkdf(own[key_id], salt, "tokenferry record")
        for use in ("line", "pseudonym"):
            audit = bytes.fromhex(setting(admin, "audit"))
            secrets[use] = hkdf(audit, bytes(32), f"tokenferry audit {use}")
        secrets["control"] = b"a text that this process has held in the ordinary way"
        return places(mappings, secrets), pool.flags

    with observer, engine:
        return *examine(question), engine.stat("pinned")


def test_keys_and_the_pool_are_hidden_and_locked(tmp_path):
    variables = {"TOKENFERRY_THREADS": "2"}
    ((found, flags, pinned),) = run_ranks(1, look_at_a_store, tmp_path, variables=variables)
    kept = ["line", "pseudonym", *(f"ring {n}" for n in range(4))]  # The others are wiped.
    assert found == {"control": {"dumped"}} | {name: {"locked"} for name in kept}
    assert {"dd", "lo"} <= set(flags)
    assert pinned


def look_at_a_group(rank, pki):
    credentials = Credentials(pki / "a.pem", pki / "a.key", pki / "ca.pem", ["a"])
    options = {"num_experts": 2, "hidden": 4096, "top_k": 1, "credentials": credentials}
    with ExpertGroup(device="cpu", _setup=_Setup(host_name=str(rank)), **options) as group:
        x, ids = torch.randn(256, 4096).bfloat16(), torch.full((256, 1), 1 - rank)
        assert torch.equal(group.apply(x, ids, torch.ones(256, 1), lambda batch: batch.x), x)
        if rank == 0:
            return examine(
                lambda mappings: places(mappings, dict(enumerate(seal_contexts(mappings))))
            )
    return None


@either_transport
def test_the_keys_of_a_sealed_channel_are_hidden_and_locked(tmp_path):
    run("certs", tmp_path, "a")
    found, _ = run_ranks(2, look_at_a_group, tmp_path, variables={"TOKENFERRY_THREADS": "2"})
    assert found == {0: {"locked"}, 1: {"locked"}}  # One for each direction.
