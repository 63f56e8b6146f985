"""Puts the library's warnings and alerts into vLLM's log."""

import logging


class _ToVllm(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("vllm.tokenferry").log(
            record.levelno, "tokenferry: %s", record.getMessage(), exc_info=record.exc_info
        )


def share_vllms_log() -> None:
    """vLLM sets up only its own logger, so Python would print ours with no time, level or name."""
    if not (ours := logging.getLogger("tokenferry")).handlers:
        ours.addHandler(_ToVllm())
        ours.propagate = False  # Some of vLLM's dependencies give the root a handler.
