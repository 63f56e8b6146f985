"""Packed, sealed records, as someone with access to the pool sees and changes them."""

import stat
import struct
import subprocess
import sys

import pytest
import torch
from paths import DATA
from pools import map_new_pool, pools
from ranks import run_ranks
from tiny_models import CACHE, assert_same, greedy, make_model, prompt

from tokenferry import AccessDenied, IntegrityError, InvalidArgument, KVStore
from tokenferry.integrations.transformers import StoredCache

pytestmark = pytest.mark.usefixtures("kv_backend")

KEYS = DATA / "keys-v1.txt"
TOKENS, IDS = list(range(768)), list(range(48))


class Saved:
    """Two layers and three chunks, saved."""

    def __init__(self, device, values=None, **options):
        if values is None:
            values = torch.randn(
                2, 48, 16, 576, generator=torch.Generator().manual_seed(0)
            ).bfloat16()
        self.values, self.pages = values.to(device), values.to(device, copy=True)
        before = pools()
        self.store = KVStore(list(self.pages), model="m", capacity="8MiB", **options)
        self.pool = map_new_pool(before)
        self.store.save(TOKENS, IDS).wait()

    def records(self):
        """Their ranges; they lie side by side, layer by layer."""
        start = 0
        while start < self.store.stats()["stored_bytes"]:
            (size,) = struct.unpack_from("<I", self.pool, start + 8)
            yield slice(start, start := start + size)

    def load(self):
        self.pages.view(torch.uint8).fill_(1)
        with self.store.lookup(TOKENS) as hit:
            self.store.load(hit, IDS).wait()

    def restores(self):
        self.load()
        return torch.equal(self.pages.view(torch.uint8), self.values.view(torch.uint8))

    def ratio(self):
        return self.store.stats()["raw_bytes"] / self.store.stats()["stored_bytes"]


@pytest.mark.parametrize("seal", [False, True])
def test_bfloat16_packs_and_every_bit_pattern_survives(device, seal):
    normal = Saved(device, seal=seal)
    assert normal.ratio() > 1.4
    assert normal.restores()
    mixed = normal.values.clone()
    mixed.view(torch.int16).view(-1)[::13][: 2**16] = torch.arange(-(2**15), 2**15, device=device)
    saved = Saved(device, mixed, seal=seal)
    assert saved.ratio() > 1.2
    assert saved.restores()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_what_does_not_shrink_grows_by_under_a_percent(device, dtype):
    noise = torch.randint(256, (2, 48, 16, 1152), dtype=torch.uint8).view(dtype)
    saved = Saved(device, noise)
    assert 0.99 < saved.ratio() < 1
    assert saved.restores()


def test_capacity_counts_stored_bytes_through_evictions(device):
    saved, seen = Saved(device), []
    for first in range(1, 60):
        saved.pages.normal_()
        saved.store.save([first, *TOKENS[1:]][: 256 * (1 + first % 3)], IDS).wait()
        seen.append(saved.store.stats())
    # Random data packs to random sizes, so after any one save gaps may cost a chunk.
    stats = max(seen[-10:], key=lambda stats: stats["raw_bytes"])
    assert stats["stored_bytes"] <= stats["pool_bytes"] < stats["raw_bytes"] / 1.15


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_the_pool_holds_no_run_of_the_plain_bytes(device, pack):
    unsealed, sealed = Saved(device, pack=pack, seal=False), Saved(device, pack=pack)
    raw = unsealed.values.cpu().view(torch.uint8).numpy().tobytes()
    bodies = b"".join(unsealed.pool[record][400:] for record in unsealed.records())

    def runs_found(pool, plain):
        return sum(pool.find(plain[at : at + 12]) >= 0 for at in range(5000, len(plain), 9973))

    assert runs_found(unsealed.pool, bodies if pack else raw) > 100
    assert runs_found(sealed.pool, raw) == runs_found(sealed.pool, bodies) == 0


@pytest.mark.parametrize("where", [0, 4, 8, 20, 50, 60, 64, 68, 72, 79, 90, 5000, -1])
def test_a_flipped_bit_gives_zeros_and_an_error_and_the_store_goes_on(device, where):
    saved = Saved(device)
    record = list(saved.records())[4]  # Layer 1, chunk 1.
    saved.pool[range(record.start, record.stop)[where]] ^= 4
    with pytest.raises(IntegrityError, match="1 chunks failed") as error:
        saved.load()
    expected = saved.values.clone()
    expected[1, 16:32] = 0
    assert error.value.pages == IDS[16:32]
    assert torch.equal(saved.pages, expected)
    assert (saved.store.lookup(TOKENS).tokens, saved.store.stats()["chunks"]) == (256, 1)
    saved.pages.copy_(saved.values)
    saved.store.save(TOKENS, IDS).wait()
    assert saved.restores()


def test_records_open_under_the_same_key_file_alone_and_on_any_device(device):
    ours, theirs = Saved(device, key_file=KEYS), Saved("cpu", key_file=str(KEYS), backend="native")
    ours.pool[:], theirs.pool[:] = theirs.pool[:], ours.pool[:]
    assert ours.restores()
    assert theirs.restores()
    assert Saved(device, seal=False).pool[:] == Saved("cpu", seal=False, backend="native").pool[:]
    stranger = Saved(device)
    stranger.pool[:] = ours.pool[:]
    with pytest.raises(IntegrityError):
        stranger.load()
    assert not stranger.pages.any()


def writers_and_nonces(rank):
    saved = Saved("cpu", key_file=KEYS)
    saved.store.save(TOKENS, IDS, tenant="other").wait()
    return [saved.pool[record][16:56] for record in saved.records()]


@pytest.mark.parametrize("backend", ["native"])
def test_no_nonce_repeats_across_saves_processes_and_restarts():
    uses = [use for _ in range(2) for own in run_ranks(2, writers_and_nonces) for use in own]
    assert len(set(uses)) == len(uses) == 48


def test_a_model_emits_no_token_from_a_damaged_record(device):
    model, ids = make_model("llama").to(device), prompt(0, 40, device)
    with StoredCache(model, max_tokens=50, capacity="1MiB", chunk_tokens=16) as cache:
        model(ids, **{CACHE: cache})
        before = pools()
        cache.save(ids).wait()
        map_new_pool(before)[cache.stats()["stored_bytes"] - 1] ^= 1
        assert cache.restore(ids) == 32
        with pytest.raises(IntegrityError):
            greedy(model, ids, cache)
        assert cache.get_seq_length() == 0
        assert cache.restore(ids) == 16
        assert_same(greedy(model, ids, cache), greedy(model, ids))


@pytest.mark.parametrize("backend", ["native"])
def test_keygen_writes_a_private_file_and_overwrites_none(tmp_path):
    line = [sys.executable, "-m", "tokenferry", "keygen", tmp_path / "keys"]
    subprocess.run(line, check=True, umask=0)
    written = (tmp_path / "keys").read_text()
    assert stat.S_IMODE((tmp_path / "keys").stat().st_mode) == 0o600
    assert Saved("cpu", key_file=tmp_path / "keys").restores()
    again = subprocess.run(line, capture_output=True, text=True)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)
    assert "File exists" in again.stderr
    assert (tmp_path / "keys").read_text() == written


def test_a_key_file_reads_the_same_as_an_editor_saves_it(tmp_path):
    text = KEYS.read_text().replace("\n", " \r\n\r\n").replace(" * ", "\t*\t").replace("6d", "6D")
    (tmp_path / "keys").write_text(text.rstrip(), encoding="utf-8-sig")
    saved = Saved("cpu", key_file=tmp_path / "keys")
    saved.pool[:] = Saved("cpu", key_file=KEYS).pool[:]
    assert saved.restores()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("keys 1", "keys 3", "line 2 names a version"),
        ("tokenferry-keys 1", "", "line 3 must be 'tokenferry-keys 1'"),
        ("* 11", "* 1", "line 3 must end in a key"),
        ("* 11", "* 1g", "line 3 must end in a key"),
        ("seal * 2", "seal * 1", "line 5 repeats a key id"),
        ("seal * 2", "seal * 4294967296", "line 5 must have a key id"),
        ("name 61636d65", "name acme", "line 6 must name the tenant"),
        ("name 61636d65", "name *", "line 6 repeats"),
        ("seal 61636d65", "# ", "each tenant must have"),
    ],
)
def test_a_bad_key_file_names_its_line_and_shows_no_key(tmp_path, old, new, words):
    (tmp_path / "keys").write_text(KEYS.read_text().replace(old, new))
    with pytest.raises(InvalidArgument, match=words) as error:
        Saved("cpu", key_file=tmp_path / "keys")
    assert "1111111" not in str(error.value)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent", "No such file"),
        ("/", "Is a directory"),
        ("/dev/zero", "over 16 MiB"),
        (3, "a path"),
    ],
)
def test_a_key_file_that_cannot_be_read_is_refused(path, words):
    with pytest.raises(InvalidArgument, match=words):
        Saved("cpu", key_file=path)


def test_a_tenant_without_keys_is_denied(tmp_path):
    lines = [line for line in KEYS.read_text().splitlines() if " * " not in line]
    (tmp_path / "keys").write_text("\n".join(lines))
    store = KVStore([torch.zeros(48, 16)], model="m", capacity="1MiB", key_file=tmp_path / "keys")
    store.save(TOKENS, IDS, tenant="acme").wait()
    assert store.lookup(TOKENS, tenant="acme").tokens == 768
    with pytest.raises(AccessDenied):
        store.lookup(TOKENS)
