"""The C++ includes point one way."""

import re
from functools import cache

import pytest
from paths import ROOT

SOURCE = ROOT / "src"

# What each area may include besides itself and the public headers.
_BELOW = {
    "core": set(),
    "plan": {"core"},
    "device": {"core"},
    "record": {"core", "device"},
    "observe": {"core", "device", "record"},
    "fabric": {"core", "device", "record", "observe", "plan"},
    "ep": {"core", "device", "record", "observe", "plan", "fabric"},
    "kv": {"core", "device", "record", "observe"},
}


def files(folder):
    found = [
        str(path.relative_to(SOURCE))
        for path in (SOURCE / folder).rglob("*")
        if path.suffix in {".cpp", ".hpp", ".cu", ".cuh"}
    ]
    assert found
    return sorted(found)


@cache
def includes(file):
    names = re.findall(r'^\s*#\s*include "(.+?)"', (SOURCE / file).read_text(), re.MULTILINE)
    return {name for name in names if not name.startswith("tokenferry/")}


@cache
def reached(file):
    """With what those include in turn. A cycle ends in a RecursionError."""
    return includes(file).union(*map(reached, includes(file)))


def test_every_area_has_a_rule():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == _BELOW.keys()


@pytest.mark.parametrize("area", _BELOW)
def test_an_area_includes_only_those_below_it(area):
    for file in files(area):
        assert {name.split("/")[0] for name in reached(file)} <= _BELOW[area] | {area}, file


def test_the_kv_cache_knows_no_client_device_or_key():
    forbidden = ("kv/client/", "device/backend.hpp", "device/cuda/", "record/key_", "record/secret")
    for file in files("kv/cache"):
        assert not [name for name in reached(file) if name.startswith(forbidden)], file


def test_the_kv_client_sees_only_the_interface_of_the_cache():
    interface = {"kv/cache/cache.hpp", "kv/cache/chunk.hpp", "kv/cache/tiers/stopped.hpp"}
    interface |= {
        f"kv/cache/server/{name}.hpp" for name in ("connection", "encoding", "protocol", "socket")
    }
    for file in files("kv/client"):
        if file != "kv/client/cache_options.cpp":  # It lists the tiers of a store's own cache.
            assert {name for name in reached(file) if name.startswith("kv/cache/")} <= interface, (
                file
            )
