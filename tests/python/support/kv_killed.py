"""Kills writers of one folder at seeded points, and checks the folder after each.

It is a program of its own so that it can fork them, which spares each the import of PyTorch. It
prints the number of flushed prompts that it found again.
"""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from tiered import Engine, prompt

CHUNKS = 5


def write_until_killed(options, point, pipe):
    """Reports each prompt that a flush has covered."""
    engine = Engine(**options)
    leases = []
    for number in itertools.count():
        engine.save(prompt((point, number), CHUNKS))
        if number % 3 == 0 and number < 9 and engine.store.flush():
            # What is flushed may still be evicted, unless it is leased.
            leases.append(engine.store.lookup(prompt((point, number), CHUNKS)))
            os.write(pipe, bytes([number]))


def kill_writer(options, point):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            write_until_killed(options, point, writer)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        flushed = pipe.read(1)
        time.sleep(random.Random(point).uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return flushed + pipe.read()


def main(folder, key_file, points, backend):
    torch.set_num_threads(1)
    survivors = 0
    for point in range(int(points)):
        tight = point % 2 == 1
        options = {"disk": Path(folder) / str(tight), "key_file": key_file, "backend": backend}
        # A tight folder has to evict. Its pool holds no whole prompt, so a hit leases the disk.
        options |= {"disk_capacity": "250KB", "pool": 2} if tight else {"pool": 8}
        flushed = kill_writer(options, point)
        with Engine(**options) as engine:
            found = [engine.restore(prompt((point, number), CHUNKS)) for number in range(100)]
            assert all(found[number] == CHUNKS for number in flushed), (point, found)
            if not tight:
                assert found[: flushed[-1]] == [CHUNKS] * flushed[-1], (point, found)
                assert engine.restore(prompt((0, 0), CHUNKS)) == CHUNKS
            assert engine.stat("disk_errors") == 0, point
        survivors += len(flushed)
    print(survivors)


if __name__ == "__main__":
    main(*sys.argv[1:])
