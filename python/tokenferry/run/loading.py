"""Loads the model on all ranks. Rank 0 runs it, and the others only its experts."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import CONFIG_NAME

from tokenferry.errors import Error, InvalidArgument
from tokenferry.experts._ranks import position
from tokenferry.integrations._weights import cached_folder
from tokenferry.integrations.transformers import SpreadExperts, StoredCache, load_spread
from tokenferry.integrations.transformers._blocks import NoExperts
from tokenferry.integrations.transformers._loading import importing_model_code
from tokenferry.run import prompting

_PREFILL_TOKENS = 8192  # Bounds the activations of a long context.
_MODEL_FILES = (".safetensors", ".bin", ".json", ".py")


@dataclass(frozen=True)
class Job:
    model: str
    context: Path | None
    prompt: str | None
    max_new_tokens: int
    dtype: str
    max_tokens: int | None = None
    trust_remote_code: bool = False


class Reader:
    """What rank 0 needs for text. It comes before the weights, so that a mistake shows at once."""

    def __init__(self, job: Job) -> None:
        config = load(AutoConfig, job.model, job.trust_remote_code).get_text_config()
        self.limit: int = getattr(config, "max_position_embeddings", None) or 2**20
        self.context = prompting.read_context(job.context, self.limit) if job.context else ""
        self.tokenizer = load(AutoTokenizer, job.model, job.trust_remote_code)
        self.limit = min(self.limit, job.max_tokens or self.limit)


@contextmanager
def serving(
    job: Job, device: torch.device, step: Callable[[str], None]
) -> Iterator[tuple[Any, SpreadExperts | None]]:
    """Collective. At its end, each rank runs its experts until all have got there."""
    # cuDNN's attention builds a plan for each new length, which takes longer than the attention.
    torch.backends.cuda.enable_cudnn_sdp(False)
    step(f"Loading {job.model}")
    dtype = choose_dtype(job.dtype, device)
    try:
        with _loading(job.model):
            spread = load_spread(
                job.model, device=device, dtype=dtype, trust_remote_code=job.trust_remote_code
            )
    except NoExperts:
        if position(None)[1] > 1:
            problem = f"{job.model} has no experts to spread, so it needs --ranks 1"
            raise InvalidArgument(problem) from None
        spread = None
    if spread is None:
        dense = load(AutoModelForCausalLM, job.model, job.trust_remote_code, dtype=dtype)
        yield dense.to(device), None
        return
    if position(None)[0] > 0:
        _free_dense_weights(spread)
    yield spread.model, spread
    spread.serve()
    spread.close()  # Not after a failure, which this rank must report before the others lose it.


def _free_dense_weights(spread: SpreadExperts) -> None:
    experts = {weight for layer in spread._layers for weight in layer.module.parameters()}
    for weight in set(spread.model.parameters()) - experts:
        weight.data = weight.data.new_empty(0)


def weights_name(job: Job) -> str:
    """For a Hub model, the commit that was last loaded, whether or not its weights are downloaded
    yet. For a folder, it changes whenever one of the model's files does."""
    folder = Path(job.model)
    with _loading(job.model):
        if not folder.is_dir():
            if (snapshot := cached_folder(job.model, CONFIG_NAME)) is None:
                raise Error("the Hugging Face cache does not name its commit, which --disk needs")
            return f"{job.model}@{snapshot.name}"
        files = sorted(file.resolve() for file in folder.iterdir() if file.suffix in _MODEL_FILES)
        states = [(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return hashlib.sha256(repr(states).encode()).hexdigest()


def next_token(model: Any, cache: StoredCache, tokens: list[int]) -> int:
    for part in torch.tensor([tokens], device=model.device).split(_PREFILL_TOKENS, dim=1):
        last = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        logits = model(part, use_cache=True, **last, **cache.as_argument(model)).logits
    return int(logits[0, -1].argmax())


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return ends if isinstance(ends, list) else [ends]


def choose_dtype(choice: str, device: torch.device) -> str:
    # Without AVX-512, PyTorch's 16-bit matrix products are many times slower than FP32 ones.
    slow = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return "float32" if choice == "auto" and slow else choice


def load(kind: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    with _loading(name), importing_model_code() if trust_remote_code else nullcontext():
        return kind.from_pretrained(name, trust_remote_code=trust_remote_code, **options)


def quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    quieten_transformers()
    try:
        yield
    except NoExperts:
        raise
    except Exception as error:  # The hub, the parsers and the weight readers share no base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code=True" in str(error):
            cause = "it has code of its own; to trust that, pass --trust-remote-code to run"
        cause = cause.removeprefix("load_spread: ")
        raise Error(f"--model: cannot load {name}: {cause}") from error
