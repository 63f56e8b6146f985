"""Stores with a pool of their own, or with a server's, behind one set of options."""

from contextlib import ExitStack, contextmanager

from cache_server import CacheServer
from in_process import run

from tokenferry import Quota


def pseudonym(tenant, key_file):
    return run("audit", "pseudonym", tenant, "--key-file", key_file).strip()


@contextmanager
def cache_options(served, key_file, capacity, reserved=None, **tiers):
    """The options of a store. `reserved` is the bytes that the tenant "acme" has."""
    with ExitStack() as stack:
        options = {"key_file": key_file, "pack": False}
        if served:
            if reserved is not None:
                tiers["reserve"] = f"{pseudonym('acme', key_file)}={reserved}"
            yield options | {"cache": stack.enter_context(CacheServer(capacity, **tiers)).socket}
        else:
            quotas = {} if reserved is None else {"acme": Quota(reserved=reserved)}
            yield options | {"capacity": capacity, "quotas": quotas} | tiers
