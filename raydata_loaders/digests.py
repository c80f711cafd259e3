"""Short hashes, for keys, fingerprints and checks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from zlib_ng.zlib_ng import crc32


def digest(value: Any) -> str:
    """A short hash of a JSON-able value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def checksum_of(blocks: Iterable[Any]) -> int:
    """The CRC-32 of those bytes, end to end."""
    value = 0
    for block in blocks:
        value = crc32(block, value)
    return value
