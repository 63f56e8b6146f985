"""PyTorch 2.10's Gloo prints a line for each connection, and ranks' lines run into each other."""

import re

GLOO = re.compile(r"\[Gloo\]|peer ranks|connected to|^[\d\s\[\],]*$")


def without_gloo(text):
    return [line for line in text.splitlines() if not GLOO.search(line)]
