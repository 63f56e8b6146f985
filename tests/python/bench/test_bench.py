"""The KV benchmarks at tiny sizes: what they report, and that their checks notice wrong data."""

import gc
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from tokenferry import Error, InvalidArgument, KVStore, Transfer
from tokenferry.bench import kv, openssl, sample, ttft, ttft_baselines
from tokenferry.bench.cache import Cache, Shape
from tokenferry.bench.decoder import Decoder, Widths

CPU = torch.device("cpu")


def bench(*arguments, **variables):
    line = [sys.executable, "-m", "tokenferry", "bench", *map(str, arguments)]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    return subprocess.run(line, capture_output=True, text=True, timeout=600, env=variables)


def small_bench():
    return ttft.FirstTokenBench(ttft.SMALL, sample.noise(), CPU, 0, lambda step: None)


@pytest.fixture
def sample_file(tmp_path):
    np.save(tmp_path / "own.npy", sample.noise().values[:3, :, :40, :24].view(torch.uint16).numpy())
    return tmp_path / "own.npy"


def test_bench_kv_times_both_shapes_and_the_lookup(device):
    done = bench("kv", "--device", device, "--size", "1MiB", "--seconds", 0, "--noise")
    own = ["openssl_decrypt's"] if device == "cpu" else ["copy_to_host's"]
    own += ["mla-576, beside", "Products' slowdown"]
    cases = ["qwen2.5-7b: 256 tokens, 14.0 MiB", "mla-576: 256 tokens", "lookup_int32"]
    cases += ["short_loads_pass"]
    for words in [*cases, *own, "normal noise", "sealed_save", "Raw / stored", "Staging"]:
        assert words in done.stdout, done.stderr


def test_bench_kv_reports_how_its_sample_packs(sample_file):
    options = ("--backend", "torch", "--device", "cpu", "--size", "1MiB", "--seconds", 0, "--json")
    result = json.loads(bench("kv", *options, "--sample", sample_file).stdout)
    assert (result["sample"], result["backend"]) == ("the sample own.npy", "torch")
    for case in result["cases"]:
        assert case["ratios"]["restore_over_copy"] > 0
        assert case["ratios"]["sealed_restore_over_openssl"] > 0
        beside = {
            name: case["products"][f"{name}_beside"]["median"] for name in ("copy", "restore")
        }
        ratio = case["ratios"]["sealed_restore_over_copy_beside_products"]
        assert ratio == pytest.approx(beside["copy"] / beside["restore"])
        assert case["ratios"]["product_slowdown"] > -1
        assert 1.25 < case["ratios"]["raw_over_stored"] < 1.6


def test_bench_ttft_times_every_candidate(device, sample_file, tmp_path):
    options = ("--device", device, "--tokens", 512, "--tokens", 256, "--seconds", 0, "--json")
    done = bench("ttft", *options, "--sample", sample_file, "--plot", tmp_path / "ttft.png")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    ways = ["recompute", "load_then_compute", "pytorch_pipeline", "tokenferry"]
    assert [(case["tokens"], list(case["timings"])) for case in result["cases"]] == [
        (256, ways),
        (512, ways),
        (256, ways[2:]),
        (512, ways[2:]),
    ]
    assert result["scaled_down"] == (device == "cpu")
    assert (tmp_path / "ttft.png").read_bytes().startswith(b"\x89PNG")


def test_bench_ttft_says_how_it_ran():
    done = bench("ttft", "--device", "cpu", "--tokens", 256, "--seconds", 0, "--noise")
    for words in ("Scaled down", "4 layers", "normal noise", "SDPA, flash", "the transfer alone"):
        assert words in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("ttft", "--tokens", 1000), "a multiple of 256"),
        (("ttft", "--noise", "--tokens", 2**30), "GiB are free"),
        (("kv", "--noise", "--sample", "any.npy"), "cannot go with --sample"),
        (("kv", "--sample", __file__), "is not a KV sample"),
        (("sample",), "or --noise"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, words):
    done = bench(*arguments, XDG_CACHE_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    lines = [line for line in done.stderr.splitlines() if not line.endswith(" ...")]
    assert (done.returncode > 0, done.stdout, len(lines)) == (True, "", 1), done.stderr
    assert words in lines[0]
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"(", 1)),
        lambda path: np.save(path, np.array([{}])),
        lambda path: np.save(path, np.zeros((1, 2, 4, 4), np.float32)),
        lambda path: np.save(path, np.zeros((1, 2, 0, 4), np.uint16)),
        lambda path: np.save(path, np.full((1, 2, 4, 4), 0x7FC0, np.uint16)),
    ],
    ids=["empty", "cut", "header", "pickle", "type", "no tokens", "nan"],
)
def test_a_damaged_sample_is_refused(sample_file, damage):
    damage(sample_file)
    with pytest.raises(InvalidArgument, match="is not a KV sample"):
        sample.read(sample_file)


def test_tiles_keep_layers_kinds_and_channels_apart():
    labels = torch.arange(3 * 2 * 5).view(3, 2, 1, 5).expand(3, 2, 20, 5).bfloat16()
    cache = Cache(Shape(6, 2, (3, 4)), 48, sample.Sample(labels, "labels"), CPU)
    for index, content in enumerate(cache.contents()):
        token = labels[index // 4, index % 2, 0].repeat(3)[:12].view(3, 4)
        assert torch.equal(content, token.expand(3, 16, 3, 4))


def test_resuming_from_shuffled_pages_equals_recomputing(device):
    cache = Cache(Shape(2, 2, (2, 64)), 64, sample.noise(), torch.device(device), new_tokens=16)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    decoder = Decoder(Widths(hidden=96, heads=6, mlp=64, vocabulary=200), cache, dtype)
    without_cache = decoder.resume(lambda layer: None)
    wanted = decoder.recompute()
    assert (decoder.resume(lambda layer: None) - wanted).abs().max() < 0.1
    assert (without_cache - wanted).abs().max() > 0.5


def test_candidates_take_turns_where_host_memory_is_short(monkeypatch):
    monkeypatch.setattr(ttft, "require_memory", lambda *_: None)
    monkeypatch.setattr(ttft._native, "available_host_bytes", lambda: 1)
    case = small_bench().measure(ttft.TRANSFER, 256)
    assert (case.took_turns, list(case.timings)) == (True, ["pytorch_pipeline", "tokenferry"])


def test_a_restore_that_writes_nothing_is_noticed(monkeypatch):
    monkeypatch.setattr(KVStore, "load", lambda self, *_: self.save([], []))
    monkeypatch.setattr(Transfer, "wait_layer", lambda *_: None)
    with pytest.raises(Error, match="the plain store restored differ"):
        kv.measure_transfers("mla-576", 1, sample.noise(), CPU, 0, "auto")
    with pytest.raises(Error, match="tokenferry restored differ"):
        small_bench().measure(ttft.TRANSFER, 256)


def test_a_layer_that_arrives_late_is_noticed(monkeypatch):
    on_time = ttft_baselines._on_cpu

    def late(*arguments):
        load = on_time(*arguments)()
        return lambda: lambda layer: layer == 3 and [*map(load, range(4))]

    monkeypatch.setattr(ttft_baselines, "_on_cpu", late)
    with pytest.raises(Error, match="the logits of pytorch_pipeline differ"):
        small_bench().measure(ttft.MODEL, 256)


def test_the_openssl_floor_decrypts_and_verifies(monkeypatch):
    monkeypatch.setattr(openssl, "_UPDATE_BYTES", 300)
    sealed, opened = np.zeros(1000, np.uint8), np.ones(1000, np.uint8)
    message = openssl._Message(openssl._libcrypto(), sealed, opened)
    opened[:] = 0
    message.open()
    assert (opened == 1).all()
    sealed[-1] ^= 1
    with pytest.raises(Error, match="EVP_CipherFinal_ex"):
        message.open()


def test_a_case_frees_its_pages_at_once(monkeypatch):
    """At 1M tokens they fill most of a GPU, so the next case cannot wait for a collection."""
    pages = []

    def watched(*arguments):
        cache = Cache(*arguments)
        pages.append(weakref.ref(cache.tensors[0]))
        return cache

    monkeypatch.setattr(ttft, "Cache", watched)
    gc.disable()
    try:
        small_bench().measure(ttft.MODEL, 256)
        assert pages[0]() is None
    finally:
        gc.enable()
