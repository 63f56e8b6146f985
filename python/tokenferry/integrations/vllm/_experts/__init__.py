"""The plugin that gives vLLM's expert parallelism to `ExpertGroup`."""

import os

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._experts.support import VARIABLE


def register() -> None:
    """vLLM calls this in each of its processes, as one of the `vllm.general_plugins`."""
    wanted = os.environ.get(VARIABLE) or "0"
    if wanted not in ("0", "1"):
        raise InvalidArgument(f"{VARIABLE} must be 0 or 1, got {wanted!r}")
    if wanted == "1":
        try:
            from tokenferry.integrations.vllm._experts.prepare_finalize import install
        except (ImportError, AttributeError) as error:
            raise InvalidArgument(f"{VARIABLE}: cannot serve this vLLM: {error}") from error
        install()
