"""`StoredCache` with recurrent, sparse, windowed and shared layers, against the stock model."""

import shutil

import pytest
import torch
import transformers
from cache_server import CacheServer
from causal_models import (
    MODEL_TYPES,
    RESTORED,
    TOLERANCE,
    answer,
    build,
    chat,
    error,
    judge,
    tokens,
)
from paths import DATA
from pools import map_new_pool, pools
from tiny_models import (
    assert_same,
    greedy,
    make_hybrid_sample_model,
    make_sample_model,
    make_tokenizer,
)

from tokenferry import IntegrityError, InvalidArgument
from tokenferry.integrations.transformers import StoredCache, spread_experts
from tokenferry.integrations.transformers._stored.parts import Rows, State, Window
from tokenferry.run import answering, prompting

# Gated DeltaNet, Mamba2 alone, both in one layer, compressed with a window, an indexer, shared KV.
KINDS = ["qwen3_5_text", "mamba2", "falcon_h1", "deepseek_v4", "deepseek_v32", "gemma4_text"]
KINDS += ["jamba"]  # Mamba-1, whose parallel scan cannot go on from a state.


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def stored(model, **options):
    settings = {"max_tokens": 128, "capacity": "4MiB", "chunk_tokens": 16, "trim_windows": True}
    return StoredCache(model, **(settings | options))


def ask(model, cache, ids, **options):
    restored = cache.restore(ids)
    output, logits = answer(model, ids, cache, **options)
    assert error(logits, answer(model, ids, max_new_tokens=len(logits))[1]) < TOLERANCE
    cache.save(output)
    return restored


@pytest.mark.parametrize("model_type", KINDS)
def test_a_chat_resumes_within_a_chunk_of_where_it_stopped(model_type):
    restored, worst = chat(build(model_type), trim_windows=True)
    assert restored == RESTORED
    assert worst < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("lfm2", State), ("mamba2", State), ("deepseek_v32", Rows), ("mistral", Window)],
)
def test_the_comparison_notices_a_part_that_is_not_restored(model_type, kind, monkeypatch):
    for_load = kind.for_load

    def elsewhere(part, stop, length):
        paged = for_load(part, stop, length)
        if kind is Rows and len(part.buffers) == 2:  # Only the indexer's keys are lost.
            return paged
        return paged._replace(pages=[pages.zero_().clone() for pages in paged.pages])

    model, ids = build(model_type), tokens(0, 34)
    with stored(model, trim_windows=True) as cache:
        ask(model, cache, ids, max_new_tokens=1)
        monkeypatch.setattr(kind, "for_load", elsewhere)
        monkeypatch.setattr(cache._storage, "any_prefix", False)
        assert cache.restore(ids) == 32
        assert error(answer(model, ids, cache)[1], answer(model, ids)[1]) > 10 * TOLERANCE


@pytest.mark.usefixtures("kv_backend")
@pytest.mark.parametrize("model_type", ["lfm2", "gemma3_text"])
def test_resume_points_outlive_the_cache_on_disk(device, model_type, tmp_path, key_file):
    model, ids = build(model_type).to(device), tokens(0, 45).to(device)
    options = {"disk": tmp_path, "key_file": key_file, "name": "tiny@1"}
    with stored(model, **options) as cache:
        assert ask(model, cache, ids) == 0
        assert cache.flush()
        assert cache.stats()["disk_written_chunks"] >= 3
    with torch.inference_mode():
        cache = stored(model, **options)
    with cache:
        assert ask(model, cache, ids) == 32
        assert ask(model, cache, answer(model, ids)[0]) == 48


@pytest.mark.parametrize("model_type", ["lfm2", "mamba2", "gemma3_text", "mistral"])
def test_a_shared_prefix_becomes_a_resume_point(model_type):
    model, document = build(model_type, num_hidden_layers=4), tokens(0, 35)
    prompts = [torch.cat([document, tokens(seed, 40)], 1) for seed in (1, 2, 3)]
    with stored(model) as cache:
        assert [ask(model, cache, ids, max_new_tokens=1) for ids in prompts] == [0, 0, 32]


@pytest.mark.parametrize(("model_type", "restored"), [("lfm2", 16), ("gemma3_text", 31)])
def test_a_prompt_that_ends_on_a_bound_can_be_saved_after_a_long_answer(model_type, restored):
    model, ids = build(model_type), tokens(0, 32)
    with stored(model) as cache:
        cache.restore(ids)
        answer(model, ids, cache, max_new_tokens=35)
        cache.save(ids)
        assert ask(model, cache, ids) == restored


def test_a_pass_that_is_cut_at_a_bound_returns_what_a_whole_one_does():
    model, ids = build("qwen3_5_text"), tokens(0, 40)
    options = {"labels": ids, "output_hidden_states": True, "attention_mask": torch.ones_like(ids)}
    expected = model(ids, **options)
    with stored(model) as cache:
        got = model(ids, **options, **cache.as_argument(model))
        for name in ("loss", "logits", "hidden_states"):
            assert_same(got[name], expected[name])
        cache.save(ids)
        assert cache.restore(ids) == 32


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba", "deepseek_v4", "gemma3_text"])
def test_assisted_decoding_takes_back_states_and_windows(model_type):
    model, ids = build(model_type), tokens(0, 15).repeat(1, 3)
    with stored(model) as cache:
        options = {"prompt_lookup_num_tokens": 5}
        assert [ask(model, cache, ids, **options) for _ in range(2)] == [0, 32]
        assert ask(model, cache, answer(model, ids)[0]) == 48


@pytest.mark.parametrize(("model_type", "words"), [("lfm2", "state"), ("gemma3_text", "window")])
def test_a_crop_that_would_lose_a_state_or_a_window_is_refused(model_type, words):
    model, ids = build(model_type), tokens(0, 70)
    with stored(model) as cache:
        model(ids[:, :60], **cache.as_argument(model))
        with pytest.raises(InvalidArgument, match=words):
            cache.crop(20)
        got = model(ids[:, 60:], **cache.as_argument(model)).logits
        assert_same(got, model(ids).logits[:, 60:])


@pytest.mark.parametrize("model_type", ["gemma4_text", "deepseek_v32"])
def test_without_trimming_any_prefix_can_be_cropped_to_and_saved(model_type):
    model, ids = build(model_type), tokens(0, 70)
    with stored(model, trim_windows=False) as cache:
        model(tokens(0, 90), **cache.as_argument(model))
        cache.save(ids[:, :40])
        cache.crop(20)
        got = model(ids[:, 20:], **cache.as_argument(model)).logits
        assert_same(got, model(ids).logits[:, 20:])
        assert [ask(model, cache, ids[:, :n]) for n in (20, 70)] == [16, 32]


def test_a_trimmed_layer_holds_only_the_chunks_of_its_window():
    model, ids = build("gemma3_text"), tokens(0, 100)
    with stored(model) as cache:
        for _ in range(2):
            ask(model, cache, ids)
            keys = cache.layers[0].keys
            assert keys.untyped_storage().nbytes() <= 32 * keys[:, :, 0].nbytes


def test_a_model_emits_no_token_from_a_damaged_state():
    model, ids = build("mamba2"), tokens(0, 40)
    with stored(model) as cache:
        model(ids, **cache.as_argument(model))
        before = pools()
        cache.save(ids).wait()
        map_new_pool(before)[cache.stats()["stored_bytes"] - 1] ^= 1
        assert cache.restore(ids) == 32
        with pytest.raises(IntegrityError):
            answer(model, ids, cache)
        assert ask(model, cache, ids) == 0


def test_chunks_must_hold_whole_compressed_groups():
    model = build("deepseek_v4")
    with pytest.raises(InvalidArgument, match="multiple of the 8 tokens"):
        answer(model, tokens(0, 9), stored(model, chunk_tokens=12))


def test_what_the_first_release_stored_for_a_windowed_model_is_found(tmp_path):
    folder = shutil.copytree(DATA / "stored-cache-v1", tmp_path / "kv")
    model, ids = make_sample_model(), torch.arange(50)[None]
    options = {"disk": folder, "key_file": DATA / "keys-v1.txt", "name": "sample@1"}
    with StoredCache(model, max_tokens=64, capacity="1MiB", chunk_tokens=16, **options) as cache:
        assert cache.restore(ids, tenant="blue", extra=b"adapter") == 16
        for length, restored in ((50, 48), (35, 32)):
            assert cache.restore(ids[:, :length]) == restored
            assert_same(greedy(model, ids[:, :length], cache), greedy(model, ids[:, :length]))


@pytest.mark.parametrize(
    ("make", "name"), [(make_sample_model, "sample@1"), (make_hybrid_sample_model, "hybrid@1")]
)
def test_the_stored_sample_of_windows_and_states_is_found(make, name, tmp_path):
    folder = shutil.copytree(DATA / "stored-cache-groups-v1", tmp_path / "kv")
    model, ids = make(), torch.arange(50)[None]
    with stored(model, disk=folder, key_file=DATA / "keys-v1.txt", name=name) as cache:
        assert cache.restore(ids) == 48
        assert_same(greedy(model, ids, cache), greedy(model, ids))


def test_a_hybrid_model_resumes_after_an_image():
    text = build("qwen3_5_text")
    config = text.config.to_dict()
    config["rope_parameters"] |= {"partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    vision |= {"num_heads": 2, "patch_size": 2, "num_position_embeddings": 16}
    model = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=config, vision_config=vision, image_token_id=120)
    ).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.generation_config = text.generation_config
    ids = torch.cat([tokens(1, 10), torch.full((1, 16), 120), tokens(2, 14)], 1)
    image = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    image["mm_token_type_ids"] = (ids == 120).int()
    expected = answer(model, ids, **image)[1]
    with stored(model) as cache:
        for restored in (0, 32):
            assert cache.restore(ids, extra={10: b"1"}) == restored
            output, logits = answer(model, ids, cache, **image)
            assert error(logits, expected) < TOLERANCE
            cache.save(output, extra={10: b"1"})
            assert ask(model, cache, tokens(0, 40)) == restored


def test_a_hybrid_model_with_spread_experts_resumes():
    plain, model, ids = build("qwen3_next"), build("qwen3_next"), tokens(0, 40)
    with spread_experts(model), stored(model) as cache:
        for restored in (0, 32):
            assert cache.restore(ids) == restored
            assert error(answer(model, ids, cache)[1], answer(plain, ids)[1]) < TOLERANCE
            cache.save(ids)


def test_two_caches_share_a_server(key_file):
    model, ids = build("lfm2"), tokens(0, 40)
    with CacheServer() as server:
        with pytest.raises(InvalidArgument, match="needs name"):
            stored(model, cache=server.socket)
        for restored in (0, 32):
            with stored(model, cache=server.socket, key_file=key_file, name="tiny@1") as cache:
                assert ask(model, cache, ids) == restored


def test_run_restores_the_context_of_a_hybrid_model(tmp_path):
    model, tokenizer, text = make_hybrid_sample_model(), make_tokenizer(), "A ferry sails. " * 5
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "context.txt").write_text(text)
    question = "When does it leave, and what does it take on board?"  # More than a chunk.
    job = answering.Job(str(tmp_path), tmp_path / "context.txt", question, 4, "float32")
    result = answering.answer(job, torch.device("cpu"), lambda step: None)
    context, rest = prompting.tokenize(tokenizer, text.strip(), question)
    new, _ = greedy(model, torch.tensor([context + rest]), count=4)
    assert (result.restored_tokens, result.same_first_token) == (64, True)
    assert result.answer == tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_every_causal_model_is_served_rightly_or_refused():
    verdicts = [judge(model_type) for model_type in MODEL_TYPES]
    results = [verdict.result for verdict in verdicts]
    assert [verdict for verdict in verdicts if verdict.result == "wrong"] == []
    assert results.count("served") >= 0.9 * (len(results) - results.count("not built"))
    assert results.count("not built") <= 0.1 * len(results)
