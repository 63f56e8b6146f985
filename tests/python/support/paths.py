"""Folders of the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).parent
"""A program that runs here can import the tests' shared helpers."""
ROOT = SUPPORT.parents[2]
DATA = ROOT / "tests/data"
