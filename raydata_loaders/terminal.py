"""Printing names and texts that come from files, which must not be able to steer the terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

# Control characters, and the marks that reverse the direction of what follows.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(lines: Iterable[str]) -> str:
    return "\n".join(map(one_line, lines))


def say(*lines: str) -> None:
    print(printable(lines), flush=True)


def show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(one_line(f"warning: {message}"), file=sys.stderr)
