"""gzip, zstd, xz and bzip2 streams, recognised by their magic numbers."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

# What reading a missing, truncated or corrupt file raises.
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,  # a data frame, or the skippable frame of pzstd
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9]": bz2.open,
}


def open_decompressed(stream: io.BufferedReader[Any]) -> io.BufferedIOBase:
    """Return a decompressing reader over `stream`, or `stream` itself if it is not compressed.

    The result has `peek` and `read1`. Closing a decompressing reader leaves `stream` open.
    """
    magic = stream.peek(10)
    return next((wrap(stream) for pattern, wrap in _DECOMPRESSORS.items() if re.match(pattern, magic)), stream)
