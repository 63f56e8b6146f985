"""KV from a trained model. How well a cache packs depends on its values, so noise would mislead."""

import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tokenferry.errors import Error, InvalidArgument

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = 6
_TOKENS = 512
_RUN_TOKENS = 16
_MOST_BYTES = 8_000_000


@dataclass(frozen=True)
class Sample:
    """`values` is BF16 of shape (layers from first to last, keys then values, tokens, channels)."""

    values: torch.Tensor
    source: str

    def tile(
        self, shape: tuple[int, ...], depth: float, kind: int, device: torch.device
    ) -> torch.Tensor:
        """Keys (`kind` 0) or values (1) of the one layer at `depth`, which is in [0, 1).

        Dimension 0 of `shape` counts tokens. The same arguments give the same tensor.
        """
        part = self.values[int(depth * len(self.values)), kind].to(device)
        length, channels = part.shape
        tokens, width = shape[0], math.prod(shape[1:])
        # A wider token is made of several distant ones, so that each column stays one channel.
        copies = -(-width // channels)
        wide = torch.cat([part.roll(i * length // copies, 0) for i in range(copies)], 1)
        # Runs start at random: with a period, a page in the wrong place could pass for right.
        random = torch.Generator().manual_seed(int(depth * 2**20) * 2 + kind)
        starts = torch.randint(length, (-(-tokens // _RUN_TOKENS), 1), generator=random).to(device)
        rows = (starts + torch.arange(_RUN_TOKENS, device=device)).flatten()[:tokens] % length
        return wide[:, :width].contiguous().index_select(0, rows).view(shape)


def noise() -> Sample:
    values = torch.randn(_LAYERS, 2, _TOKENS, 192, generator=torch.Generator().manual_seed(0))
    return Sample(values.bfloat16(), "normal noise")


def default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "tokenferry" / "kv-sample.npy"


def read(path: Path) -> Sample:
    def damaged(cause: str) -> InvalidArgument:
        return InvalidArgument(f"{path} is not a KV sample: {cause}. Name another, or delete it")

    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise damaged(f"it must be a file of at most {_MOST_BYTES:,} bytes")
    try:
        # Mapping never unpickles, and allocates nothing on the header's word.
        bits = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise damaged("it is cut short, or no .npy array of numbers") from error
    if bits.dtype != np.uint16 or bits.ndim != 4 or bits.shape[1] != 2 or bits.size == 0:
        wanted = "uint16 of shape (layers, 2, tokens, channels)"
        raise damaged(f"it must hold {wanted}, got {bits.dtype} of shape {bits.shape}")
    values = torch.from_numpy(np.array(bits, order="C")).view(torch.bfloat16)
    if not values.isfinite().all():
        raise damaged("it holds values that are not finite")
    return Sample(values, f"the sample {path.name}")


def create(path: Path) -> None:
    """Runs the model and writes the file, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / "sample.npy"
        np.save(draft, _compute().view(torch.uint16).numpy(), allow_pickle=False)
        draft.replace(path)


def _compute() -> torch.Tensor:
    from pydoc_data.topics import topics

    try:
        import huggingface_hub
        import transformers

        huggingface_hub.logging.set_verbosity_error()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            MODEL, dtype=torch.float32, trust_remote_code=False
        )
    except Exception as error:  # The hub, the parsers and the weight readers share no base class.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise Error(
            f"cannot load {MODEL} for the KV sample: {cause}. Pass --sample FILE or --noise"
        ) from error
    prose = " ".join(topics["objects"].replace("*", "").split())
    ids = tokenizer(prose, return_tensors="pt").input_ids[:, :_TOKENS]
    with torch.no_grad():
        layers = model(ids, use_cache=True).past_key_values.layers
    chosen = [layers[round(i * (len(layers) - 1) / (_LAYERS - 1))] for i in range(_LAYERS)]
    by_head = torch.stack([torch.cat([layer.keys, layer.values]) for layer in chosen])
    return by_head.transpose(2, 3).flatten(3).bfloat16().contiguous()
