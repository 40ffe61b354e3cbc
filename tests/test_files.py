import os
import signal
import stat
from pathlib import Path

import pytest

from rnn_adv import files


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_replacement_keeps_symlinks_and_permissions(tmp_path):
    (target := tmp_path / "target").touch(0o640)
    (tmp_path / "link").symlink_to(target)
    files.write_atomic(tmp_path / "link", "new")
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o640)


def test_a_private_file_is_never_readable_by_others(tmp_path):
    (path := tmp_path / "state").touch(0o644)
    with files.open_atomic(path, private=True) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_interrupted_transaction_changes_nothing(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")

    def write_and_interrupt():
        with files.commit_together():
            files.write_atomic(tmp_path / "a", "new")
            files.delete_file(tmp_path / "b")
            with files.open_atomic(tmp_path / "c"):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert read_directory(tmp_path) == {"a": "old", "b": "old"}


def test_sigint_between_two_renames_is_delivered_after_both(tmp_path, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr(Path, "replace", lambda *paths: (os.replace(*paths), signal.raise_signal(signal.SIGINT)))

    def write_both():
        with files.commit_together():
            files.write_atomic(tmp_path / "a", "new")
            files.write_atomic(tmp_path / "b", "new")

    with pytest.raises(KeyboardInterrupt):
        write_both()
    assert read_directory(tmp_path) == {"a": "new", "b": "new"}


def test_an_inherited_descriptor_is_appended_to(tmp_path):
    with open(tmp_path / "out", "a") as stream:
        print("old", file=stream, flush=True)
        files.write_atomic(f"/dev/fd/{stream.fileno()}", "new")
    assert read_directory(tmp_path) == {"out": "old\nnew"}
