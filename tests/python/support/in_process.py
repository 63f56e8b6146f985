"""Runs the `tokenferry` command in this process, which spares it the imports."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tokenferry.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*arguments):
    with (
        patch.object(sys, "argv", ["tokenferry", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Done(ended.value.code or 0, out.getvalue(), err.getvalue())


def run(*arguments):
    done = attempt(*arguments)
    assert done.status == 0, done.err
    return done.out


def refusal(*arguments):
    """The one line with which it fails."""
    done = attempt(*arguments)
    assert (done.status != 0, done.out, done.err.count("\n")) == (True, "", 1), done
    return done.err


def answer(*arguments):
    """What it prints, parsed after --json, or else the one line with which it fails."""
    done = attempt(*arguments)
    if done.status:
        assert (done.out, done.err.count("\n")) == ("", 1)
        return done.err
    return json.loads(done.out) if "--json" in arguments else done.out
