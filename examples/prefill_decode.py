"""One machine reads a long context, and another answers from its KV. Both need the key file:
python prefill_decode.py prefill redis://server keys.txt harbour.txt
python prefill_decode.py decode redis://server keys.txt harbour.txt --prompt 'Who may sail?'"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenferry.integrations.transformers import StoredCache

NEW_TOKENS = 32


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["prefill", "decode"])
    parser.add_argument("url")
    parser.add_argument("key_file")
    parser.add_argument("context", type=Path)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    model.to(device)
    text = arguments.context.read_text(encoding="utf-8-sig") + arguments.prompt
    ids = tokenizer(text, return_tensors="pt").input_ids.to(device)

    with StoredCache(
        model,
        name=arguments.model,
        max_tokens=ids.shape[1] + NEW_TOKENS,
        capacity="1GiB",
        chunk_tokens=64,
        remote=arguments.url,
        key_file=arguments.key_file,
    ) as cache:
        restored = cache.restore(ids)
        print(f"Restored {restored} of {ids.shape[1]} tokens")
        unread = ids[:, restored:]
        for _ in range(NEW_TOKENS if arguments.role == "decode" else 1):
            logits = model(unread, **cache.as_argument(model), logits_to_keep=1).logits
            unread = logits.argmax(-1)
            if arguments.role == "decode":
                print(tokenizer.decode(unread[0]), end="", flush=True)
        cache.save(ids)  # The end of `with` waits until the server has it.
    print()


if __name__ == "__main__":
    main()
