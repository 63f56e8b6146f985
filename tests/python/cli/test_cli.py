"""The commands, run as users run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from gloo_lines import without_gloo
from tiny_models import greedy, make_model, make_tokenizer

import tokenferry
from tokenferry import InvalidArgument, _native
from tokenferry._text import printable
from tokenferry.doctor import self_test
from tokenferry.run import prompting

CONTEXT = (
    "The ferry leaves at nine.\nIt takes forty cars, and <|end|> is painted on its side.\n" * 2
)


def command(*arguments, launcher=()):
    line = [sys.executable, *launcher, "-m", "tokenferry", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600)


def figures(*arguments, launcher=()):
    done = command(*arguments, "--json", launcher=launcher)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models")
    for name in ("qwen3_moe", "llama"):
        make_model(name).save_pretrained(path / name)
        make_tokenizer().save_pretrained(path / name)
    (path / "context.txt").write_text(CONTEXT)
    return path


def run_arguments(folder, model, context="context.txt"):
    return ("run", "--model", folder / model, "--context", folder / context, "--prompt", "When?")


@pytest.mark.parametrize(
    ("model", "ranks", "torchrun"),
    [("qwen3_moe", 3, False), ("qwen3_moe", 2, True), ("llama", 1, False)],
)
def test_run_answers_as_the_unchanged_model(folder, device, model, ranks, torchrun):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    options = [
        "--device",
        device,
        "--max-new-tokens",
        12,
        *([] if torchrun else ["--ranks", ranks]),
    ]
    result = figures(*run_arguments(folder, model), *options, launcher=launcher if torchrun else ())

    tokenizer = make_tokenizer()
    context, question = prompting.tokenize(tokenizer, CONTEXT.strip(), "When?")
    new, _ = greedy(make_model(model), torch.tensor([context + question]), count=12)
    assert result["answer"] == tokenizer.decode(new, skip_special_tokens=True).strip()
    assert (result["ranks"], result["restored_tokens"]) == (ranks, len(context) // 32 * 32)
    assert result["same_first_token"]
    assert min(result["cold_seconds"], result["restored_seconds"]) > 0
    assert 0 < result["exchange_share"] < 1 if ranks > 1 else result["exchange_share"] == 0


def test_run_prints_its_figures(folder):
    done = command(*run_arguments(folder, "qwen3_moe"), "--max-new-tokens", 2)
    for words in ("8 of 8 on rank 0", "First token, cold", "First token, restored", "the exchange"):
        assert words in done.stdout, done.stderr
    assert re.search(r"Back end\W+(native|torch)", done.stdout)
    assert torch.cuda.is_available() or f"CPU, {_native.vector_set()}" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda f: (*run_arguments(f, "llama"), "--ranks", 2), "no experts to spread"),
        (lambda f: (*run_arguments(f, "llama"), "--max-new-tokens", 999), "takes 1024 tokens"),
        (lambda f: run_arguments(f, "absent"), "cannot load"),
        (lambda f: run_arguments(f, "llama", "absent.txt"), "does not exist"),
        (lambda f: ("bench", "ep", "--ranks", 0), "--ranks"),
        (lambda f: ("bench", "ep", "--ranks", 1, "--tokens", 10**8), "GiB are free"),
        (lambda f: ("bench", "kv", "--size", "lots"), "a size such as"),
        (lambda f: ("bench", "kv", "--plot", f / "plot.doc"), "must end in .png"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, words):
    done = command(*arguments(folder))
    lines = [line for line in without_gloo(done.stderr) if not line.endswith(" ...")]
    assert (done.returncode > 0, done.stdout, len(lines)) == (True, "", 1), done.stderr
    assert words in lines[0]


def test_what_native_libraries_print_stays_out_of_a_ranks_figures():
    program = """
import os
from tokenferry.cli import launch
print("before")
with launch.ranks(1, 1, launch.DeviceChoice.CPU):
    os.write(1, b"native\\n")
    print("figure")
print("after")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, without_gloo(done.stderr)) == ("before\nfigure\nafter\n", ["native"])


@pytest.mark.parametrize(
    "saved", [b"a\nb \xc3\xa9", b"\xef\xbb\xbfa\r\nb \xc3\xa9\r\n", b"\n\na\rb \xc3\xa9\n\n"]
)
def test_a_context_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "c").write_bytes(saved)
    assert prompting.read_context(tmp_path / "c", 100) == "a\nb é"


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("ferry".encode("utf-16"), "not UTF-8"),
        ("ferry".encode("utf-16-le"), "not UTF-8"),
        (b" \r\n", "is empty"),
        (b"a" * 10_000, "more than the model's 100 tokens"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "empty", "long"],
)
def test_a_context_that_cannot_be_read_names_the_cause(tmp_path, saved, words):
    (tmp_path / "c").write_bytes(saved)
    with pytest.raises(InvalidArgument, match=words):
        prompting.read_context(tmp_path / "c", 100)


def test_text_stays_text():
    tokenizer = make_tokenizer()
    context, question = prompting.tokenize(tokenizer, "a<|end|>b", "<|end|>?")
    assert (context + question).count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(context + question) == "User: a<|end|>b\n\n<|end|>?<|end|>Answer:"
    assert printable("\x1b[2Jé\r\n") == "\\x1b[2Jé\\r\n"


def test_figures_print_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = command("plan", "--platform", "h800", "--ranks", 8, "--tokens", 1)
    assert (done.returncode, "\\xb5s" in done.stdout) == (0, True), done.stderr


def test_doctor_tests_each_back_end(device, tmp_path):
    report = figures("doctor", "--output", tmp_path / "report.json")
    assert (
        report["versions"]["tokenferry"] == tokenferry.__version__ == metadata.version("tokenferry")
    )
    passed = {(t["backend"], t["part"]) for t in report["self_tests"] if t["device"] == device}
    assert passed == {(b, part) for b in ("native", "torch") for part in ("experts", "kv")}
    timed = {row["candidate"] for row in report["benchmarks"] if row["device"] == device}
    assert {"native", "torch", "copy", "torch, plain", "native, packed and sealed"} <= timed
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["self_tests"], saved["unfinished"]) == (report["self_tests"], None)


def test_the_self_test_notices_wrong_results(monkeypatch):
    monkeypatch.setattr(tokenferry.ExpertGroup, "apply", lambda self, x, *_: x)
    monkeypatch.setattr(tokenferry.KVStore, "load", lambda self, *_, **__: self.save([], []))
    results = [case.run() for case in self_test.cases(torch.device("cpu"), None)]
    unharmed = {"row order", "a rank without tokens", "cancel"}
    assert {result["case"] for result in results if result["passed"]} == unharmed


def test_bench_ep_times_the_floor_and_the_baseline(device, tmp_path):
    ranks = 2 if device == "cpu" else torch.cuda.device_count()
    shape = ("--tokens", 1, "--tokens", 9, "--hidden", 64, "--experts", 8 * ranks, "--seconds", 0)
    result = figures("bench", "ep", "--device", device, *shape, "--plot", tmp_path / "ep.png")
    baseline = "pytorch_gloo" if device == "cpu" else "pytorch_nccl" if ranks > 1 else "pytorch"
    assert [list(case["timings"])[:3] for case in result["cases"]] == [
        ["floor", "tokenferry", baseline]
    ] * 2
    assert (tmp_path / "ep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="no MPI")
def test_bench_ep_times_mpi_under_mpiexec():
    shape = ["--tokens", "9", "--hidden", "64", "--seconds", "0"]
    line = [sys.executable, "-m", "tokenferry", "bench", "ep", "--mpi", "--json", *shape]
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_btl": "^tcp",
    }
    printed = subprocess.check_output(["mpiexec", "-n", "2", *line], env=os.environ | open_mpi)
    assert json.loads(printed)["cases"][0]["timings"]["mpi_alltoallv"]["median"] > 0
