"""The checksums of prepared data: of a whole shard, of each of its blocks, and of a JSON file."""

import hashlib
import json
import zlib
from typing import Any

from gptjax.system.files import PathLike, write_json

BLOCK_BYTES = 4096  # A page, so that checking a window reads no more from a disk than the window itself does.


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def shard_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def block_sums(blocks: bytes | memoryview, whole: str) -> bytes:
    """The CRC-32 of each block, after the shard's digest `whole`, which ties the sums to the manifest."""
    seed, sums = zlib.crc32(whole.encode()), bytearray()
    for start in range(0, len(blocks), BLOCK_BYTES):
        sums += zlib.crc32(blocks[start : start + BLOCK_BYTES], seed).to_bytes(4, "little")
    return bytes(sums)


def write_sealed(path: PathLike, content: dict[str, Any], version: int) -> None:
    """Writes an object, with the digest of all its other entries as `checksum`."""
    content = {"format_version": version, **content}
    write_json(path, content | {"checksum": digest(content)})
