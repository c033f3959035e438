"""CRC-32C, of bytes and of the content of a JSON object."""

import json
from typing import Any

import google_crc32c
import numpy as np

_DIGITS = 8


def checksum(content: bytes | np.ndarray) -> str:
    return f"{google_crc32c.value(content):0{_DIGITS}x}"


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """With a `checksum` of the other keys, which no change of their order or layout alters."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    as_read = json.loads(json.dumps(rest))  # Keys that are numbers come back as text, which sorts otherwise.
    return rest | {"checksum": checksum(json.dumps(as_read, sort_keys=True).encode())}


def is_broken(content: dict[str, Any]) -> bool:
    """What has no checksum passes, unless a flipped bit has only renamed that key."""
    if "checksum" in content:
        return content["checksum"] != sealed(content)["checksum"]
    suspects = [key for key, value in content.items() if isinstance(value, str) and len(value) == _DIGITS]
    return any(content[key] == sealed({k: v for k, v in content.items() if k != key})["checksum"] for key in suspects)
