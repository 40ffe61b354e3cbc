"""Locate public datasets on disk, and download missing files that have a pinned hash."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pooch

from rnn_adv.errors import InputError
from rnn_adv.progress import report_progress

_NSL_KDD_MIRRORS = (
    "https://raw.githubusercontent.com/defcom17/NSL_KDD/27bbbdf5c5cccf9970b8b6037a0f19dc09c5a0a9/",
    "https://raw.githubusercontent.com/jmnwong/NSL-KDD-Dataset/9d544d0eb9b87d7e2f43ff65733bdb644631d12f/",
    "https://raw.githubusercontent.com/HoaNP/NSL-KDD-DataSet/5d61d4a211279b2eeb6272c678e0d3935e0cd58c/",
)


def get_data_directory() -> Path:
    return Path(os.environ.get("RNN_ADV_DATA") or pooch.os_cache("rnn-adv")).expanduser()


@dataclass(frozen=True)
class Download:
    name: str  # relative to the data directory
    sha256: str
    mirrors: tuple[str, ...]

    @property
    def path(self) -> Path:
        return get_data_directory() / self.name


KDD_TRAIN = Download(
    "nsl-kdd/KDDTrain+.txt", "1b86d2f957b33082081bba410fe129b475efebcc13c9014c3f447c8271aadf95", _NSL_KDD_MIRRORS
)
KDD_TEST = Download(
    "nsl-kdd/KDDTest+.txt", "fa46b0935342616aa83b7c2578db355b6a7aaabbc492248172c7a1e8b7ab8f84", _NSL_KDD_MIRRORS
)


class _ProgressAdapter:
    """The part of tqdm's interface that Pooch calls."""

    def __init__(self, name: str) -> None:
        self.name, self.total, self.byte_count = name, 0, 0

    def update(self, size: int) -> None:
        self.byte_count += size
        report_progress(f"Downloading {self.name}", self.byte_count, self.total or self.byte_count + 1)

    def reset(self) -> None:
        self.byte_count = 0

    def close(self) -> None:
        pass


def fetch_files(*downloads: Download) -> list[Path]:
    """Download the missing files of `downloads`, and return all their paths. An existing file is never replaced."""
    pooch.get_logger().setLevel("WARNING")
    for download in downloads:
        path, reason = download.path, "no mirror is known"
        for mirror in download.mirrors:
            if path.exists():
                break
            try:
                downloader = pooch.HTTPDownloader(
                    progressbar=_ProgressAdapter(path.name), chunk_size=1 << 16, timeout=20
                )
                pooch.retrieve(
                    mirror + quote(path.name), download.sha256, path.name, path.parent, downloader=downloader
                )
            except ValueError:
                reason = "a mirror sent other content"
            except OSError as error:
                reason = error.strerror if isinstance(error.strerror, str) else "no mirror could be reached"
        if not path.exists():
            names = " and ".join(other.path.name for other in downloads if not other.path.exists())
            raise InputError(
                f"could not download {path.name} ({reason}). Put {names} in {path.parent}, "
                f"or set RNN_ADV_DATA to a directory that has {download.name}"
            )
    return [download.path for download in downloads]
