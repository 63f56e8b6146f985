"""Finds and maps the host pools of this process's stores."""

import mmap
from contextlib import suppress
from pathlib import Path


def pools():
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The collector may close an earlier store meanwhile.
            if "memfd:tokenferry" in str(link.readlink()):
                found[link.stat().st_ino] = link
    return found


def map_new_pool(before):
    (link,) = (link for inode, link in pools().items() if inode not in before)
    with link.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)
