"""Runs `cache drop`, and finds what is left of a prompt."""

import json

from in_process import attempt
from tiered import CHUNK, kv_of


def chunks_in(data, tokens):
    """How many chunks of an unsealed, unpacked prompt have left a row in these bytes."""
    rows = [kv_of(tokens, layer, 128).view(-1, CHUNK, 128)[:, 0].numpy() for layer in range(3)]
    return sum(any(row.tobytes() in data for row in chunk) for chunk in zip(*rows, strict=True))


def files(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("tokenferry-data-*"))


def values(redis):
    return b"".join(map(redis.admin.get, redis.admin.keys()))


def drop(*arguments):
    done = attempt("cache", "drop", "--json", *arguments)
    counts = json.loads(done.out)
    assert counts.pop("complete") == (done.status == 0), done
    return counts, done.err
