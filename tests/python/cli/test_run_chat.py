"""`tokenferry run` as a chat, against stock transformers."""

import io
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from in_process import attempt
from published_models import write_listed
from tiny_models import greedy, make_model, make_tokenizer

from tokenferry._text import printable
from tokenferry.integrations.transformers import load_spread
from tokenferry.run import loading, prompting

CONTEXT = "The ferry leaves at nine, and takes forty cars.\n" * 6
QUESTIONS = ["When?", "And <|end|> then?", "Why?"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    make_model("qwen3_moe").save_pretrained(tmp_path / "model")
    chat_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "context.txt").write_text(CONTEXT)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # The command sets it.
    monkeypatch.delenv("TOKENFERRY_KEY_FILE", raising=False)
    threads = torch.get_num_threads()
    yield tmp_path
    torch.set_num_threads(threads)


def options(folder, *more):
    return ["run", "--model", folder / "model", "--max-new-tokens", 8, "--device", "cpu:0", *more]


def run_here(*arguments):
    done = attempt(*arguments)
    if dist.is_initialized():  # A command that fails leaves that to the end of its process.
        dist.destroy_process_group()
    return done


def expected(model, context, questions):
    tokenizer, turns = chat_tokenizer(), []
    for question in questions:
        opening, rest = prompting.tokenize(tokenizer, context.strip(), question, turns)
        new, _ = greedy(model, torch.tensor([opening + rest]), count=8)
        turns.append((question, tokenizer.decode(new, skip_special_tokens=True).strip()))
    return [answer for _, answer in turns]


def test_a_conversation_is_laid_out_as_its_template_says():
    tokenizer = chat_tokenizer()
    opening, rest = prompting.tokenize(tokenizer, "C", "<|end|>?", [("Q", "A")])
    text = "user: C\n\nQ<|end|>assistant: A<|end|>user: <|end|>?<|end|>assistant: "
    assert (tokenizer.decode(opening), tokenizer.decode(opening + rest)) == ("user: C", text)
    assert rest.count(tokenizer.eos_token_id) == 3
    tokenizer.chat_template = None
    assert (
        tokenizer.decode(prompting.tokenize(tokenizer, "", "R", [("Q", "A")])[1]) == "Q\nA\n\nR\n"
    )


def test_ranks_chat_and_a_later_run_restores_the_context(folder):
    model = make_model("qwen3_moe")
    kept = options(folder, "--context", folder / "context.txt", "--disk", folder / "kv", "--json")
    line = [sys.executable, "-m", "tokenferry", *map(str, kept), "--ranks", "2"]
    turns = []
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chat:
        for question in QUESTIONS:  # Each answer comes before the next question is asked.
            print(f"\n{question}", file=chat.stdin, flush=True)
            turns.append(json.loads(chat.stdout.readline()))
    assert chat.returncode == 0
    assert [turn["answer"] for turn in turns] == expected(model, CONTEXT, QUESTIONS)
    assert turns[0]["read_tokens"] == turns[0]["prompt_tokens"]
    assert all(turn["prompt_tokens"] - turn["read_tokens"] >= 256 for turn in turns[1:])

    def restored():
        done = run_here(*kept, "--prompt", "Who?")
        turn = json.loads(done.out or done.err)
        assert [turn["answer"]] == expected(model, CONTEXT, ["Who?"])
        return turn["prompt_tokens"] - turn["read_tokens"]

    assert restored() == 256
    for file in (folder / "kv").rglob("*data*"):
        with file.open("r+b") as data:
            data.write(bytes(2**20))
    assert restored() == 0
    model.model.embed_tokens.weight.data.neg_()
    model.save_pretrained(folder / "model")
    assert [restored(), restored()] == [0, 256]


def test_a_hub_model_is_named_by_its_commit_before_and_after_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, job = tmp_path / "models--a--b", loading.Job("a/b", None, None, 1, "auto")
    (repository / "refs").mkdir(parents=True)
    for commit in ("1" * 40, "2" * 40):
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        for name in ("config.json", "model.safetensors"):
            (snapshot / name).touch()
            assert loading.weights_name(job) == f"a/b@{commit}"


def test_a_model_that_changes_while_it_loads_stores_no_kv(folder, monkeypatch):
    def change_and_load(*arguments, **named):
        make_model("qwen3_moe").save_pretrained(folder / "model")
        return load_spread(*arguments, **named)

    monkeypatch.setattr(loading, "load_spread", change_and_load)
    done = run_here(*options(folder, "--disk", folder / "kv", "--prompt", "Who?"))
    assert (done.status, "changed while it was loading" in done.err) == (1, True)
    assert not (folder / "kv").exists()


def test_an_answer_streams_without_a_context(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("When?\n" + "Why? " * 20))
    done = run_here(*options(folder, "--max-tokens", 99))
    [answer] = expected(make_model("qwen3_moe"), "", ["When?"])
    assert done.out.strip() == printable(answer)
    assert "cut off after 8 tokens" in done.err
    assert (done.status, "--max-tokens allow 99" in done.err) == (1, True)
    assert "device must be" in run_here(*options(folder, "--device", "abacus")).err


def test_a_models_own_code_runs_only_when_asked(folder, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "code"))
    write_listed(folder / "model")
    chat_tokenizer().save_pretrained(folder / "model")
    asking = options(folder, "--prompt", "When?", "--json")
    assert "pass --trust-remote-code" in run_here(*asking).err
    assert not list(folder.glob("code/**/modeling_listed.py"))
    done = run_here(*asking, "--trust-remote-code")
    plain = transformers.AutoModelForCausalLM.from_pretrained(asking[2], trust_remote_code=True)
    assert [json.loads(done.out or done.err)["answer"]] == expected(plain, "", ["When?"])
