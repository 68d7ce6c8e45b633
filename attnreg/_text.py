"""Showing text that came from plugins, configs and models."""

import re

# Control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever could drive a terminal spelt out as an escape."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
