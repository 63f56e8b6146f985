"""The connector's options, keys and refusals, on stand-ins for vLLM's configuration."""

import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace as Fields

import pytest
import torch
from safetensors.torch import save_file

from tokenferry import InvalidArgument
from tokenferry.bench.vllm_blocks import Request
from tokenferry.integrations.vllm import _logs, _support
from tokenferry.integrations.vllm._identity import identity, require_known_weights
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._patches import recover_by_preemption
from tokenferry.integrations.vllm._scopes import Scopes


def write_weights(folder, norm=1.0):
    folder.mkdir(exist_ok=True)
    save_file({"a": torch.ones(2**20), "norm": torch.full([4], norm)}, folder / "w.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    return str(folder)


def make_config(changes=(), *, settings=(), backend="FLASH_ATTN", drafts=None):
    flags = ["is_attention_free", "is_encoder_decoder", "is_diffusion"]
    unset = ["quantization", "quantization_config", "code_revision", "multimodal_config"]
    unset += ["pooler_config"]
    model = Fields(
        **dict.fromkeys([*flags, "disable_sliding_window", "enable_sleep_mode"], False),
        **dict.fromkeys(unset),
        model="maker/model",
        model_weights="",
        model_impl="auto",
        revision=Fields(resolved="1234"),
        dtype=torch.bfloat16,
        seed=0,
        max_model_len=4096,
        is_prefix_caching_supported=True,
        hf_config=Fields(to_dict=lambda: {"rope_theta": 10000} | dict(settings)),
    )
    layer = Fields(get_attn_backend=lambda: Fields(get_name=lambda: backend))
    config = Fields(
        model_config=model,
        cache_config=Fields(cache_dtype="auto", kv_cache_dtype_skip_layers=[], kv_cache_layout=""),
        load_config=Fields(load_format="auto"),
        speculative_config=drafts and Fields(draft_model_config=drafts.model_config),
        compilation_config=Fields(static_forward_context={"layers.0": layer, "layers.1": layer}),
        attention_config=Fields(hisparse_config=None),
        parallel_config=Fields(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            distributed_executor_backend="mp",
            world_size=2,
        ),
    )
    for path, value in dict(changes).items():
        part, name = path.split(".")
        setattr(getattr(config, f"{part}_config"), name, value)
    return config


def name_of(*changes, layer="layers.0", label="", **keywords):
    return identity(make_config(*changes, **keywords), [layer], [label])


def test_whatever_changes_the_kv_changes_the_name():
    long_rope = {"rope_parameters": {"rope_type": "longrope"}}
    names = [
        name_of(),
        name_of({"model.model": "maker/other"}),
        name_of({"model.revision": Fields(resolved="5678")}),
        name_of({"model.dtype": torch.float16}),
        name_of({"model.quantization": "fp8"}),
        name_of({"cache.cache_dtype": "fp8"}),
        name_of({"load.load_format": "dummy"}),
        name_of(settings={"rope_theta": 20000}),
        name_of(settings=long_rope),
        name_of({"model.max_model_len": 8192}, settings=long_rope),
        name_of(backend="TRITON_ATTN"),
        name_of(layer="layers.1"),
        name_of(label="mine"),
        name_of(drafts=make_config({"model.model": "maker/draft"})),
        name_of(drafts=make_config({"model.model": "maker/other-draft"})),
    ]
    assert len(set(names)) == len(names)
    assert name_of({"model.max_model_len": 8192}, settings={"_name_or_path": "/a"}) == names[0]


def test_a_model_without_states_keeps_the_name_of_the_first_release():
    assert name_of() == "vllm-c0608aef087955352cc9eb33c5ab24d7700d0f8b94205ebe1fbbce87ec742bb9"


def test_the_types_of_a_state_change_the_name():
    def name(dtype):
        config = make_config()
        config.device_config = Fields(device_type="cuda")
        layer = config.compilation_config.static_forward_context["layers.0"]
        layer.get_state_shape, layer.get_state_dtype = lambda: [(3, 64)], lambda: [dtype]
        return identity(config, ["layers.0"], [], recurrent=True)

    assert name(torch.float16) != name(torch.bfloat16)


def test_a_folder_is_named_by_its_weights_and_not_its_path(tmp_path):
    first = name_of({"model.model": write_weights(tmp_path / "a")})
    assert name_of({"model.model": write_weights(tmp_path / "b")}) == first
    assert name_of({"model.model": write_weights(tmp_path / "a", norm=2.0)}) != first


def test_other_formats_of_weights_are_sampled_too(tmp_path):
    names = set()
    for value in (1.0, 2.0):
        torch.save(torch.full([2**20], value), tmp_path / "weights.bin")
        names.add(name_of({"model.model": str(tmp_path)}))
    assert len(names) == 2


def test_weights_without_a_version_need_a_namespace_for_a_lower_tier(tmp_path):
    require_known_weights(make_config({"model.model": write_weights(tmp_path / "a")}))
    with pytest.raises(InvalidArgument, match="needs namespace"):
        require_known_weights(make_config({"model.model": "s3://b/m", "model.revision": None}))


def test_an_adapter_is_named_by_its_weights(tmp_path):
    def extra(scopes, number, path):
        adapter = Fields(lora_name="same", lora_int_id=number, lora_path=path)
        return scopes.extra(Request("r", [], lora_request=adapter))

    scopes = Scopes()
    first = extra(scopes, 1, write_weights(tmp_path / "a"))
    assert extra(Scopes(), 7, str(shutil.copytree(tmp_path / "a", tmp_path / "b"))) == first
    # Rewritten while loaded: the workers may have either version.
    unknown = extra(scopes, 1, write_weights(tmp_path / "a", norm=2.0))
    assert unknown == extra(scopes, 1, str(tmp_path / "a"))
    assert len({first[0], unknown[0], extra(scopes, 2, str(tmp_path / "a"))[0]}) == 3
    assert extra(scopes, 3, str(tmp_path / "absent")) is None


def test_media_are_keyed_where_they_start():
    def request(*images, salt=None):
        features = [
            Fields(identifier=name, mm_position=Fields(offset=at, length=9)) for name, at in images
        ]
        return Request("r", [], mm_features=features, cache_salt=salt)

    extra = Scopes().extra
    one, two = extra(request(("a", 0), ("b", 300))), extra(request(("a", 0), ("c", 300)))
    assert (one[0] == two[0], one[300] == two[300]) == (True, False)
    assert extra(request(("a", 0), salt="s"))[0] not in (one[0], extra(request(salt="s"))[0])
    assert Scopes(media_hashed=False).extra(request(("a", 0))) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model.is_encoder_decoder": True}, "encoder-decoder"),
        ({"model.is_prefix_caching_supported": False}, "attend to later ones"),
        ({"model.disable_cascade_attn": False}, "cascade attention"),
        ({"parallel.decode_context_parallel_size": 2}, "context parallelism"),
        ({"parallel.distributed_executor_backend": "external_launcher"}, "external launcher"),
    ],
)
def test_an_engine_that_cannot_be_served_is_refused(change, reason):
    _support.check_config(make_config())
    with pytest.raises(InvalidArgument, match=f"cannot serve .*{reason}"):
        _support.check_config(make_config(change))


def test_sleep_mode_is_refused_only_in_the_callers_process(monkeypatch):
    sleeping = make_config({"model.enable_sleep_mode": True})
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING", raising=False)
    _support.check_config(sleeping)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    _support.check_config(make_config())
    with pytest.raises(InvalidArgument, match="cannot serve sleep mode"):
        _support.check_config(sleeping)


def test_layerwise_loads_are_refused_in_full_graphs():
    def graphs(full):
        return make_config({"compilation.cudagraph_mode": Fields(has_full_cudagraphs=lambda: full)})

    _support.check_layerwise(graphs(full=False))
    with pytest.raises(InvalidArgument, match="layerwise with full CUDA graphs"):
        _support.check_layerwise(graphs(full=True))


def test_layerwise_loads_are_refused_under_an_unknown_scheduler():
    with pytest.raises(InvalidArgument, match="layerwise cannot be used"):
        recover_by_preemption(object(), lambda damaged, restart: damaged)


def test_a_layer_that_attends_to_the_whole_prompt_is_refused():
    _support.check_layers(make_config(), bidirectional=torch.nn.Module)
    with pytest.raises(InvalidArgument, match=r"cannot serve layers\.0, whose tokens attend"):
        _support.check_layers(make_config(), bidirectional=Fields)


def test_a_multi_connector_must_recompute_failed_loads():
    _support.check_failure_policy(Fields(kv_load_failure_policy="recompute"))
    with pytest.raises(InvalidArgument, match="under MultiConnector, a failed load would fail"):
        _support.check_failure_policy(
            Fields(kv_connector="MultiConnector", kv_load_failure_policy="fail")
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"capacty": 1}, "must be among capacity, .*; got capacty"),
        ({"capacity": "lots"}, "capacity must be a size"),
        ({"capacity": 0}, "capacity must be positive"),
        ({"layerwise": "yes"}, "layerwise must be a bool"),
        ({"disk": ""}, "disk must not be empty"),
        ({"disk": "folder"}, "needs key_file"),
        ({"disk_capacity": "1GB"}, "disk_capacity needs disk"),
        ({"chunk_tokens": 100}, "multiple of vLLM's block size 48, got 100"),
        ({"remote": "$NO_SUCH_URL", "seal": False}, "NO_SUCH_URL, which is not set"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(InvalidArgument, match=message):
        Options.parse(given).for_store(48, (0, 1), 0)


def test_ranks_share_the_sizes_and_engines_get_a_folder_each(monkeypatch):
    monkeypatch.setenv("URL", "redis://:secret@127.0.0.1")
    sizes = {"capacity": "8GB", "disk_capacity": "80GB"}
    options = Options.parse(sizes | {"disk": "kv", "remote": "$URL", "key_file": "keys"})
    keywords = options.for_store(48, (1, 4), engine=2)
    assert (keywords["capacity"], keywords["disk_capacity"]) == (2 * 10**9, 20 * 10**9)
    assert (keywords["disk"], keywords["chunk_tokens"]) == (Path("kv/engine-2"), 288)
    assert keywords["remote"] == "redis://:secret@127.0.0.1"
    assert keywords["short_loads_pass"]
    assert "secret" not in repr(Options.parse({"remote": keywords["remote"], "seal": False}))


def test_warnings_reach_vllms_log_unless_the_operator_handles_them(monkeypatch, caplog):
    ours = logging.getLogger("tokenferry")
    monkeypatch.setattr(ours, "propagate", True)
    monkeypatch.setattr(ours, "handlers", [own := logging.NullHandler()])
    _logs.share_vllms_log()
    assert (ours.handlers, ours.propagate) == ([own], True)
    ours.handlers.clear()
    for _ in range(2):
        _logs.share_vllms_log()
    ours.warning("remote tier: %s", "100% full")
    heard = ("vllm.tokenferry", logging.WARNING, "tokenferry: remote tier: 100% full")
    assert caplog.record_tuples == [heard]
