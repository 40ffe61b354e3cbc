"""A simulated sensor's log, and the ways in which operators rotate it."""

import bz2
import gzip
import lzma
import os
from compression import zstd

COMPRESSORS = {"gz": gzip, "zst": zstd, "xz": lzma, "bz2": bz2}
ROTATIONS = ("rename", "copytruncate", "copytruncate with a hole")


def append_text(path, text):
    with open(path, "a") as stream:
        stream.write(text)


def compress_file(path, extension="gz"):
    """Replace `path` with its compressed copy, and return the path of that."""
    archive = path.with_name(f"{path.name}.{extension}")
    archive.write_bytes(COMPRESSORS[extension].compress(path.read_bytes()))
    path.unlink()
    return archive


def rotate_log(path, method, archive):
    """Move or copy the log at `path` to `archive`, leave an empty log, and return `archive`."""
    archive.parent.mkdir(exist_ok=True)
    if method == "rename":
        path.rename(archive)
        path.touch()
    else:
        size = archive.write_bytes(path.read_bytes())
        os.truncate(path, 0)
        if method == "copytruncate with a hole":  # as after the next write of a sensor without O_APPEND
            os.truncate(path, size)
    return archive
