"""`StoredCache` never serves KV that the tokens alone do not determine."""

import copy
import pickle

import pytest
import torch
import transformers
from causal_models import TOLERANCE, answer, build, error, tokens
from torch import nn

from tokenferry import InvalidArgument
from tokenferry.integrations.transformers import StoredCache

IDS = tokens(0, 40)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return build("llama", num_hidden_layers=2)


def stored(model, **options):
    return StoredCache(model, max_tokens=128, capacity="4MiB", chunk_tokens=16, **options)


def read(model, cache, ids, **arguments):
    return model(ids, **cache.as_argument(model), **arguments).logits


def ask(model, cache, ids, extra=b"", **inputs):
    """The documented loop, checked against the stock model. Returns the restored length."""
    expected = answer(model, ids, **inputs)[1]
    restored = cache.restore(ids, extra=extra)
    output, logits = answer(model, ids, cache, **inputs)
    assert error(logits, expected) < TOLERANCE
    cache.save(output, extra=extra)
    return restored


def long_rope(model_type):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    limit = {"original_max_position_embeddings": 32}
    own = limit if model_type == "phi3" else {}
    return build(model_type, num_hidden_layers=2, rope_parameters=rope | limit, **own)


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_longrope_keeps_short_and_long_sequences_apart(model_type):
    model, ids = long_rope(model_type), tokens(0, 70)
    with stored(model) as cache:
        # The answer to 30 tokens crosses the switch. 40 would share only what lies before it.
        lengths = [30, 70, 30, 70, 50, 40, 20]
        assert [ask(model, cache, ids[:, :n]) for n in lengths] == [0, 0, 16, 64, 48, 0, 16]


def test_kv_of_a_prefill_in_pieces_across_the_switch_is_saved_as_short():
    model, ids = long_rope("llama"), tokens(0, 70)
    with stored(model) as cache:
        read(model, cache, ids[:, :20])
        read(model, cache, ids[:, 20:])
        cache.save(ids)
        assert [ask(model, cache, ids[:, :n]) for n in (70, 24)] == [0, 16]
        cache.restore(ids[:, :24])
        with pytest.raises(InvalidArgument, match="other rotary frequencies"):
            read(model, cache, ids[:, 16:])


def test_dynamic_scaling_is_served_only_below_its_limit():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = build("llama", num_hidden_layers=2, rope_parameters=rope, max_position_embeddings=32)
    with stored(model) as cache:
        restored = []
        for length in (40, 20, 20, 40):
            model(IDS[:, :1])  # Resets the frequencies, which outlive a long request.
            expected = model(IDS[:, :length]).logits
            restored.append(cache.restore(IDS[:, :length]))
            got = read(model, cache, IDS[:, restored[-1] : length])
            assert error(got, expected[:, restored[-1] :]) < TOLERANCE
            cache.save(IDS)
        assert restored == [0, 0, 16, 0]


@pytest.mark.parametrize("assistant", ["lookup", "model", "hidden states"])
def test_assisted_decoding_goes_on_from_a_restore(model, assistant):
    ids = torch.cat([IDS, IDS[:, 5:12]], 1)
    options = {
        "lookup": {"prompt_lookup_num_tokens": 4},
        "model": {"assistant_model": build("llama", num_hidden_layers=1)},
        "hidden states": {"prompt_lookup_num_tokens": 4, "output_hidden_states": True},
    }[assistant]
    with stored(model) as cache:
        assert [ask(model, cache, ids, **options) for _ in range(2)] == [0, 32]
        assert ask(model, cache, answer(model, ids)[0]) == 48


def test_a_pass_that_repeats_the_restored_tokens_is_refused(model):
    with stored(model) as cache:
        ask(model, cache, IDS)
        cache.restore(IDS)
        with pytest.raises(InvalidArgument, match=r"give it input_ids\[:, 32:\]"):
            read(model, cache, IDS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_mask", (torch.arange(40) > 2).long()[None]),
        ("attention_mask", torch.zeros(1, 1, 40, 40)),
        ("position_ids", 2 * torch.arange(40)[None]),
        ("inputs_embeds", torch.ones(1, 40, 32)),
    ],
)
def test_other_inputs_are_saved_only_under_extra(model, name, value):
    with stored(model) as cache:
        cache.restore(IDS)
        read(model, cache, None if name == "inputs_embeds" else IDS, **{name: value})
        with pytest.raises(InvalidArgument, match=f"depends on {name}"):
            cache.save(IDS)
        with pytest.raises(InvalidArgument, match=f"depends on {name}"):
            cache.save(IDS, extra={20: b"too late"})
        cache.save(IDS, extra=b"described")
        assert ask(model, cache, IDS) == 0
        assert cache.restore(IDS, extra=b"described") == 32
        with pytest.raises(InvalidArgument, match="extra must be what restore was given"):
            cache.save(IDS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_mask", (torch.arange(40) > 2).long()[None]),
        ("position_ids", torch.arange(40)[None] + 5),
    ],
)
def test_restored_kv_is_refused_to_a_request_with_padding_or_other_positions(model, name, value):
    with stored(model) as cache:
        ask(model, cache, IDS)
        cache.restore(IDS)
        with pytest.raises(InvalidArgument, match=f"also has {name}"):
            answer(model, IDS, cache, **{name: value})
        assert ask(model, cache, IDS) == 32


def test_the_embeddings_of_the_prompt_count_as_its_tokens(model):
    embeddings = model.get_input_embeddings()(IDS)
    with stored(model) as cache:
        for restored in (0, 32):
            assert cache.restore(IDS) == restored
            got = read(model, cache, None, inputs_embeds=embeddings[:, restored:])
            assert error(got, model(IDS).logits[:, restored:]) < TOLERANCE
            cache.save(IDS)


def test_only_the_tokens_that_were_read_are_saved(model):
    with stored(model) as cache:
        read(model, cache, IDS)
        with pytest.raises(InvalidArgument, match="token 0 is 3 and the model read"):
            cache.save([3] * 40)
        with pytest.raises(InvalidArgument, match="the model it was made for"):
            read(copy.deepcopy(model), cache, IDS)


def test_a_model_that_numbers_tokens_otherwise_in_generate_keeps_both_apart():
    model = build("roberta", num_hidden_layers=2)
    with stored(model) as cache:
        read(model, cache, IDS)
        cache.save(IDS)
        for _ in range(2):
            ask(model, cache, IDS)
            restored = cache.restore(IDS)
            got = read(model, cache, IDS[:, restored:])
            assert error(got, model(IDS).logits[:, restored:]) < TOLERANCE


def test_autocast_and_the_type_of_the_weights_are_in_the_key(model):
    def last_logits(autocast):
        restored = cache.restore(IDS)  # Outside of the autocast, where it cannot know.
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            got, expected = read(model, cache, IDS[:, restored:]), model(IDS).logits
        cache.save(IDS)
        assert error(got[0, -1], expected[0, -1]) < (0.1 if autocast else TOLERANCE)
        return restored

    with stored(model) as cache:
        assert [last_logits(autocast) for autocast in (True, True)] == [0, 32]
        assert [last_logits(autocast) for autocast in (False, False)][-1] == 32
        read(model, cache, IDS[:, :1])
        model.double()
        with pytest.raises(InvalidArgument, match=r"now runs in torch\.float64"):
            read(model, cache, IDS[:, :1])
        assert [ask(model, cache, IDS) for _ in range(2)] == [0, 32]


def test_changed_weights_find_no_earlier_kv(model, caplog):
    with stored(model) as cache:
        assert [ask(model, cache, IDS) for _ in range(2)] == [0, 32]
        model.load_state_dict({name: -value for name, value in model.state_dict().items()})
        assert [ask(model, cache, IDS) for _ in range(2)] == [0, 32]
    assert "weights have changed" in caplog.text


def test_kv_computed_with_dropout_is_not_saved():
    model = build("gpt2").train()
    with stored(model) as cache:
        read(model, cache, IDS)
        cache.save(IDS)
        assert ask(model.eval(), cache, IDS) == 0


class Adapted(nn.Module):
    """What `StoredCache` reads of a layer of PEFT."""

    adapter_layer_names = ("deltas",)

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.deltas = nn.ModuleDict({name: nn.Linear(32, base.out_features) for name in "ab"})
        self.active_adapters, self.merged_adapters, self.disable_adapters = ["a"], [], False

    def forward(self, x):
        active = [] if self.disable_adapters else self.active_adapters
        return self.base(x) + sum(self.deltas[name](x) for name in active)


def test_the_active_adapter_is_in_the_key(model):
    attention = model.model.layers[0].self_attn
    with stored(model) as cache:
        assert ask(model, cache, IDS) == 0
        attention.v_proj = layer = Adapted(attention.v_proj)
        for name, restored in (("a", 0), ("b", 0), ("a", 32)):
            layer.active_adapters = [name]
            assert ask(model, cache, IDS) == restored
        layer.deltas["a"].weight.neg_()
        assert ask(model, cache, IDS) == 0
        assert cache.restore(IDS) == 32
        layer.disable_adapters = True  # After the restore.
        assert error(answer(model, IDS, cache)[1], answer(model, IDS)[1]) < TOLERANCE

        longer = tokens(1, 50)
        cache.restore(longer)
        read(model, cache, longer[:, :20])
        layer.disable_adapters = False  # In the middle of a sequence.
        for at in range(20, 33):
            read(model, cache, longer[:, at : at + 1])
        cache.save(longer)
        layer.disable_adapters = True
        assert ask(model, cache, longer) == 16


def gemma_with_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    ids = {"image_token_index": 120, "boi_token_index": 121, "eoi_token_index": 122}
    return build("gemma3", vision_config=vision, mm_tokens_per_image=16, **ids)


def test_a_restore_never_ends_inside_an_image():
    model = gemma_with_images()
    short = torch.cat([tokens(0, 24), torch.full((1, 16), 120), tokens(1, 3)], 1)
    long = torch.cat([short, tokens(2, 10)], 1)
    first, second = torch.randn(2, 1, 3, 16, 16)

    def ask_about(ids, pixels, name):
        types = (ids == 120).long()
        return ask(model, cache, ids, {24: name}, pixel_values=pixels, token_type_ids=types)

    with stored(model) as cache:
        assert [ask_about(short, first, b"1") for _ in range(2)] == [0, 16]
        assert [ask_about(long, first, b"1") for _ in range(2)] == [16, 48]
        types = (long == 120).long()
        assert cache.restore(long, extra={24: b"2"}) == 16
        got = read(model, cache, long[:, 16:], pixel_values=second, token_type_ids=types[:, 16:])
        expected = model(long, pixel_values=second, token_type_ids=types).logits
        assert error(got, expected[:, 16:]) < TOLERANCE
        cache.restore(long, extra={24: b"2"})
        cache.save(answer(model, long, cache)[0], extra={24: b"2"})  # The pixels were forgotten.
        assert ask_about(long, second, b"2") == 16
        with pytest.raises(InvalidArgument, match="from token 24 on depends on"):
            ask_about(long, second, b"")


def qwen_with_images():
    text = build("qwen2").config.to_dict()
    del text["model_type"]
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    ids = {"image_token_id": 120, "video_token_id": 121, "vision_start_token_id": 122}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.2)
    model.generation_config = build("llama", num_hidden_layers=1).generation_config
    return model


def test_the_position_offset_of_one_request_does_not_reach_the_next():
    model = qwen_with_images()
    ids = torch.cat([tokens(1, 18), torch.full((1, 16), 120), tokens(2, 20)], 1)
    image = {
        "pixel_values": torch.randn(64, 24),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
        "mm_token_type_ids": (ids == 120).int(),
    }
    text, pictured = answer(model, IDS)[1], answer(model, ids, **image)[1]
    with stored(model) as cache:
        for restored_text, restored_image in ((0, 0), (32, 48)):
            assert cache.restore(IDS) == restored_text
            assert error(answer(model, IDS, cache)[1], text) < TOLERANCE
            cache.save(IDS)
            assert cache.restore(ids, extra={18: b"1"}) == restored_image
            assert error(answer(model, ids, cache, **image)[1], pictured) < TOLERANCE
            cache.save(ids, extra={18: b"1"})
        cache.restore(ids, extra={18: b"1"})
        with pytest.raises(InvalidArgument, match="moves the later positions"):
            answer(model, ids, cache)
        cache.restore(IDS)
        answer(model, ids, **image)  # Another request, between the restore and the pass.
        with pytest.raises(InvalidArgument, match="rope_deltas"):
            read(model, cache, IDS[:, 32:])


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("bert", {"is_decoder": False}, "is_decoder is False"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "attend to later ones"),
        ("moshi", {"sliding_window": 12}, "max_tokens must be at most 12"),
        ("recurrent_gemma", {}, "a state outside of the cache"),
        ("zamba", {}, "ignores its state"),
        ("rwkv", {}, "a cache class of its own"),
    ],
)
def test_models_that_cannot_be_restored_are_refused_by_name(model_type, options, words):
    with pytest.raises(InvalidArgument, match=words):
        stored(build(model_type, **options))


def test_a_layer_that_holds_something_unknown_is_refused(model, monkeypatch):
    class Layer(transformers.DynamicLayer):
        def __init__(self):
            super().__init__()
            self.summaries = None

    kinds = transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING
    monkeypatch.setitem(kinds, "full_attention", Layer)
    with pytest.raises(InvalidArgument, match="a Layer holds summaries"):
        stored(model)


def test_a_pass_that_breaks_off_leaves_nothing_half_done(model):
    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    with stored(model) as cache:
        read(model, cache, IDS[:, :20])
        hook = model.model.layers[1].register_forward_pre_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            read(model, cache, IDS[:, 20:])
        with pytest.raises(InvalidArgument, match="broke off"):
            read(model, cache, IDS[:, 20:])
        cache.save(IDS)
        assert ask(model, cache, IDS) == 16


def test_inner_models_and_bare_layers_can_use_the_cache_and_the_model_still_pickles(model):
    expected = model.model(IDS).last_hidden_state
    with stored(model) as cache:
        for run, restored in (
            (model.model.forward, 0),
            (model.model, 32),
            (model.model.forward, 32),
        ):
            assert cache.restore(IDS) == restored
            got = run(IDS[:, restored:], **cache.as_argument(model)).last_hidden_state
            assert error(got, expected[:, restored:]) < TOLERANCE
            cache.save(IDS)
        assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)


def test_gradients_flow_through_the_kv_of_the_pass(model):
    weight = model.model.layers[0].self_attn.k_proj.weight
    with stored(model) as cache, torch.enable_grad():
        got = torch.autograd.grad(read(model, cache, IDS).sum(), weight)
        torch.testing.assert_close(got, torch.autograd.grad(model(IDS).logits.sum(), weight))
