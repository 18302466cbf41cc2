"""The end of a cache's file: a manifest in JSON, which has the checksums of the rest, and a footer with its own.

Nothing is synced. A file that a crash has torn fails its checksums, like any other damage.
"""

import json
import os
import struct
from typing import Any, BinaryIO

from xxhash import xxh3_64_intdigest

_FOOTER = struct.Struct("<QQ")  # the manifest's length and checksum. The name of the kind of file follows.


class DamagedError(Exception):
    """The message says how."""


def ending(manifest: dict[str, Any], magic: bytes) -> bytes:
    """What follows the file's data, whose length the manifest gives as its "size"."""
    text = json.dumps(manifest).encode()
    return text + _FOOTER.pack(len(text), xxh3_64_intdigest(text)) + magic


def read_manifest(file: BinaryIO, magic: bytes) -> dict[str, Any]:
    end = file.seek(0, os.SEEK_END) - _FOOTER.size - len(magic)
    file.seek(max(0, end))
    footer = file.read()
    length, checksum = _FOOTER.unpack_from(footer.ljust(_FOOTER.size))
    if footer[_FOOTER.size :] != magic or length > end:
        raise DamagedError("its end is missing")
    file.seek(end - length)
    if xxh3_64_intdigest(text := file.read(length)) != checksum:
        raise DamagedError("its manifest fails its checksum")
    manifest: dict[str, Any] = json.loads(text)
    if manifest["size"] != end - length:
        raise DamagedError("it has the wrong length")
    return manifest
