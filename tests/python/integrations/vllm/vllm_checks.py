"""What the tests of real servers have in common."""

import random
import subprocess
import sys

import pytest

CHUNK = 256
SMALL = ["--max-model-len=2048", "--kv-cache-memory-bytes=64M", "--enforce-eager"]
PRECISE = [*SMALL, "--dtype=float32"]


def keygen(path):
    subprocess.run([sys.executable, "-m", "tokenferry", "keygen", path], check=True)
    return path


def prompt(seed, length=4 * CHUNK + 20):
    return random.Random(seed).choices(range(256), k=length)


def assert_restores(server, tokens, cached=4 * CHUNK, **options):
    assert server.complete(tokens, **options).cached == 0
    own = server.complete(tokens, **options)
    assert own.cached == cached
    server.forget()
    again = server.complete(tokens, **options)
    assert again == own, (again, own)
    return own


def assert_close(answer, other):
    """For answers that were computed in different batches or pieces."""
    assert answer.tokens == other.tokens
    assert answer.logprobs == pytest.approx(other.logprobs, abs=1e-3)
