"""`tokenferry replay` on logs of OpenAI requests."""

import json
import random

import pytest
import torch
from in_process import answer

transformers = pytest.importorskip("transformers")

from openai_logs import BODIES, user, write_tokenizer  # noqa: E402

from tokenferry import KVStore  # noqa: E402
from tokenferry.planning.chat_prompts import Prompts  # noqa: E402

TEXT = "0123456789" * 10
PARTS = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder)
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    transformers.LlamaConfig(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def replay(tmp_path, model):
    def run(entries, *options, model=model):
        (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(e) + "\n" for e in entries))
        named = ["--model", model] * (model is not None)
        return answer("replay", log, "--block-tokens", 16, *named, *options)

    return run


def hits(report):
    return report["capacities"][-1]["tokenferry"]["hit_tokens"]


def test_bodies_are_rendered_as_the_server_does(model):
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(model), Prompts(str(model), 1)
    tool = '{"name": "weather", "description": null, "parameters": {"type": "object"}}'
    assert [tokenizer.decode(prompts.of(body)[0]) for body in BODIES] == [
        "<start>Once upon a time, 东京",
        "Once",
        "system: Be brief.<end>user: Hello<end>assistant: ",
        "system: Be brief.<end>user: Hi<end>user: Hello<end>assistant: ",
        "user: a\nb<end>assistant: ",
        "user: Hello<end>assistant: glad",
        "user: Hello<end>",
        "stant: ",
        f'Tools: [{{"type": "function", "function": {tool}}}]<end>user: Rain?<end>'
        'assistant: weather({"at": "Ås"})<end>tool: No<end>assistant: ',
    ]


def test_a_store_gets_the_hits_that_replay_predicts(replay, model):
    rng, chats, bodies = random.Random(1), [], []
    for _ in range(400):
        if not chats or rng.random() < 0.4:
            chats.append((rng.choice(["", "a", "b"]), [{"role": "system", "content": TEXT}]))
        salt, messages = rng.choice(chats[-25:])
        messages.append(user(rng.randbytes(rng.randint(5, 40)).hex()))
        bodies.append({"messages": list(messages)} | ({"cache_salt": salt} if salt else {}))
        messages.append({"role": "assistant", "content": rng.randbytes(10).hex()})
    report = replay(bodies, "--capacity", 16 * 120, "--capacity", "1M", "--json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    pages, options = [torch.zeros(256, 16, 64)], {"chunk_tokens": 16, "pack": False, "seal": False}
    with KVStore(pages, model="m", capacity="1MiB", **options) as store:
        store.save([0] * 16, [0]).wait()
        chunk_bytes = store.stats()["stored_bytes"]
    found = []
    for chunks in (120, 4000):
        with KVStore(pages, model="m", capacity=chunks * chunk_bytes, **options) as store:
            found.append(0)
            for body in bodies:
                ids = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
                ids, extra = ids["input_ids"], body.get("cache_salt", "").encode()
                with store.lookup(ids, extra=extra) as hit:
                    found[-1] += hit.tokens
                store.save(ids, range(len(ids) // 16), extra=extra).wait()
    assert [row["tokenferry"]["hit_tokens"] for row in report["capacities"]] == found
    assert 0 < found[0] < found[1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body},
        lambda body: {"timestamp": "2026-01-02T03:04:05Z", "request": body, "response": {}},
        lambda body: {"request": {"body": json.dumps(body)}},
        lambda body: {"prompt": body["prompt"], "extra_body": body},
    ],
    ids=["batch", "gateway", "as text", "a client's arguments"],
)
def test_a_wrapped_body_is_the_same_request(replay, wrap):
    bodies = [{"prompt": TEXT, "cache_salt": salt} for salt in "aba"]
    assert replay(map(wrap, bodies), "--json") == replay(bodies, "--json")


def test_prompts_of_every_form_and_the_size_of_kv(replay):
    report = replay([{"prompt": [TEXT, TEXT[:40]]}], "--capacity", "1MiB", "--json")
    assert (report["requests"], report["prompt_tokens"], hits(report)) == (2, 142, 32)
    assert (report["kv_bytes"], report["capacities"][0]["capacity_tokens"]) == (256, 4096)
    ids = list(range(40))
    assert hits(replay([{"prompt": ids}, {"prompt": [ids, ids]}], "--json", model=None)) == 64


def test_the_text_gives_the_hit_rate_that_a_server_would_show(replay):
    text = " ".join(replay([{"prompt": list(range(40))}] * 2).split())
    assert "everything: 50.0% hits" in text
    assert "would show at most 40.0%" in text
    assert "--kv-bytes takes the packed size" in text


def test_times_order_the_requests(replay):
    times = ["2026-01-01T00:00:01Z", "2026-01-01T00:00:03Z", "2026-01-01T01:00:02+01:00"]
    bodies = [{"prompt": [n] * 16, "timestamp": t} for n, t in zip([1, 2, 1], times, strict=True)]
    assert hits(replay(bodies, "--capacity", 16, "--json", model=None)) == 16


def test_adapters_share_nothing_and_other_requests_are_counted(replay):
    bodies = [{"prompt": TEXT, "model": name} for name in ("base", "adapter")]
    bodies += [{"url": "/v1/embeddings", "body": {"input": TEXT}}, {"body": {"prompt_embeds": "A"}}]
    report = replay(bodies, "--json")
    notes = " ".join(report["assumed"])
    assert (report["requests"], hits(report)) == (2, 0)
    assert all(words in notes for words in ("2 models", "to /embeddings", "prompt_embeds"))


def test_an_image_counts_from_its_place_on(replay, tmp_path):
    def ask(url):
        image = {"type": "image_url", "image_url": {"url": url}}
        return {"messages": [user([{"type": "text", "text": TEXT[:45]}, image])]}

    write_tokenizer(tmp_path / "parts", PARTS)
    options = ("--image-tokens", 64, "--json")
    same, other = ([ask("data:,1"), ask(url)] for url in ("data:,1", "data:,2"))
    assert hits(replay(same, *options, model=tmp_path / "parts")) == 48 + 64
    assert hits(replay(other, *options, model=tmp_path / "parts")) == 48
    assert hits(replay(other, *options)) == 0  # For a template of strings, media come first.
    assert "2 images or other media takes 1,024 tokens" in replay(same)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"custom_id": "1", "response": {"body": {}}}, "batch's output"),
        ({"url": "/v1/responses", "body": {"input": "Hi"}}, "/v1/chat/completions"),
        ({"body": '{"prompt": "cut'}, "not JSON"),
        ({"messages": "Hi"}, "messages must be"),
        ({"messages": [{"content": "Hi"}]}, "with a role"),
        ({"messages": [user(5)]}, "content must be"),
        ({"messages": [user([{"type": "text"}])]}, "content must be"),
        ({"messages": [user("Hi")], "tools": [{"type": "web_search"}]}, "tools must be"),
        ({"messages": [user("Hi")], "chat_template": "{{ 1 }}"}, "own chat_template"),
        ({"messages": [user("Hi")], "continue_final_message": True}, "chat template fails"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": [1, -2]}, "prompt must be"),
        ({"prompt": "Hi", "timestamp": "1/2/2026"}, "ISO 8601"),
        ({"input_length": 16, "hash_ids": [1]}, "all be OpenAI's"),
    ],
)
def test_a_bad_request_is_refused_with_its_line(replay, entry, words):
    refusal = replay([{"prompt": TEXT}, entry])
    assert all(part in refusal for part in ("line 2", words))


def test_text_needs_a_tokenizer_and_chat_a_template(replay, tmp_path):
    chat = [{"messages": [user(TEXT)]}]
    assert "needs --model" in replay(chat, model=None)
    assert "does not exist" in replay(chat, model=tmp_path / "absent")
    transformers.Qwen2Config().save_pretrained(tmp_path / "bare")
    assert "tokenizer" in replay([{"prompt": TEXT}], model=tmp_path / "bare")
    write_tokenizer(tmp_path / "base", None)
    assert "chat template" in replay(chat, model=tmp_path / "base")
