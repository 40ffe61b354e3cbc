import gzip
import json
import os
import shutil
import stat
from pathlib import Path

import polars as pl
import pytest
import safetensors
import safetensors.numpy

from rnn_adv import Detector, InputError
from rnn_adv.monitoring import checkpoint
from tests.support.following import FollowerRun, read_json_lines, split_log
from tests.support.rotation import append_text, compress_file, rotate_log

# Version 0.1.0 followed the first 89 records of conn.log.gz into alerts.csv, and was killed with 50 flows of the scan
# not yet reported. scores.csv has its scores for the whole log, and site.model is trained on a simulated log.
FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "checkpoint-1"


@pytest.fixture
def log(tmp_path, conn_log):
    header, records = conn_log
    (path := tmp_path / "conn.log").write_text(header + "".join(records[:50]))
    return path


@pytest.fixture
def checkpoint_path(site, log):
    FollowerRun(site, [log], log.with_name("out.json"), include_all=True).stop()
    return log.with_name("out.json.checkpoint")


def test_only_the_owner_can_read_a_checkpoint(checkpoint_path):
    assert stat.S_IMODE(checkpoint_path.stat().st_mode) == 0o600


def test_any_damage_is_reported_and_the_file_is_kept(checkpoint_path):
    content = checkpoint_path.read_bytes()
    offsets = range(0, len(content), len(content) // 40)
    flipped = (content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :] for offset in offsets)
    for damaged in (*flipped, *(content[:offset] for offset in offsets)):
        checkpoint_path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"out\.json\.checkpoint: not a checkpoint, or a damaged one"):
            checkpoint.load_checkpoint(checkpoint_path)
        assert checkpoint_path.read_bytes() == damaged


def test_a_later_format_is_refused(checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes().replace(b'format\\": 2', b'format\\": 3'))
    with pytest.raises(InputError, match="has format 3"):
        checkpoint.load_checkpoint(checkpoint_path)


def test_a_checkpoint_of_another_log_is_refused(site, log, checkpoint_path):
    with pytest.raises(InputError, match=f"belongs to {log}"):
        FollowerRun(site, [shutil.copy(log, log.with_name("other.log"))], log.with_name("out.json"))


def test_the_windows_survive_a_polars_upgrade(site, log, checkpoint_path, conn_log, monkeypatch):
    append_text(log, "".join(conn_log[1][50:]))
    expected = site.detect(log)["score"].to_list()
    monkeypatch.setattr(pl, "__version__", "99.0.0")
    monkeypatch.setattr(pl.Series, "hash", lambda series, hash_series=pl.Series.hash: hash_series(series, 99))
    FollowerRun(site, [log], output := log.with_name("out.json"), include_all=True).stop()
    assert [line["rnn_adv"]["score"] for line in read_json_lines(output)] == expected


def test_a_file_may_give_way_to_its_directory(site, log, checkpoint_path, conn_log):
    append_text(log, conn_log[1][50])
    FollowerRun(site, [log.parent], output := log.with_name("out.json"), include_all=True).stop()
    assert [line["rnn_adv"]["row"] for line in read_json_lines(output)] == list(range(1, 52))


def copy_format_1_checkpoint(path, log, **changes):
    with safetensors.safe_open(FORMAT_1 / "alerts.csv.checkpoint", "numpy") as file:
        state, tensors = json.loads(file.metadata()["rnn-adv"]), file.get_tensors()
    state["position"]["modified"] = changes.pop("modified", state["position"]["modified"])
    safetensors.numpy.save_file(tensors, path, {"rnn-adv": json.dumps(state | {"log": str(log)} | changes)})


@pytest.mark.parametrize("changes", [{}, {"hashing": "0.0.1"}, {"modified": 4 * 10**18}])
def test_a_format_1_checkpoint_resumes_without_loss(tmp_path, changes):
    header, records = split_log(gzip.decompress((FORMAT_1 / "conn.log.gz").read_bytes()).decode())
    log, output = tmp_path / "conn.log", Path(shutil.copy(FORMAT_1 / "alerts.csv", tmp_path))
    copy_format_1_checkpoint(tmp_path / "alerts.csv.checkpoint", log, **changes)
    (old_archive := tmp_path / "conn.log.9").write_text(header + "".join(records[:20]).replace("1767", "1766"))
    os.utime(old_archive, (0, 0))
    for number, (start, stop) in enumerate([(0, 120), (120, 200)]):
        log.write_text(header + "".join(records[start:stop]))
        compress_file(rotate_log(log, "rename", tmp_path / f"conn.log.{2 - number}"))
    log.write_text(header + "".join(records[200:]))
    summary = FollowerRun(Detector.load(FORMAT_1 / "site.model"), [log], output).stop()
    alerts, scores = pl.read_csv(output), pl.read_csv(FORMAT_1 / "scores.csv")
    assert (summary.record_count, alerts["count"].sum()) == (len(records) - 89, scores["alert"].sum())
    scan = alerts.filter(src_ip="10.0.1.66")
    assert scan.select("group", "count", "total").rows() == [(1, 11, 11), (1, 189, 200)]
    assert scan["score"][-1] == pytest.approx(scores["score"].max(), rel=1e-5)


@pytest.mark.parametrize("changes", [{}, {"hashing": "0.0.1"}])
def test_a_format_1_checkpoint_keeps_the_per_minute_counts(tmp_path, changes):
    (log := tmp_path / "conn.log").write_bytes(gzip.decompress((FORMAT_1 / "conn.log.gz").read_bytes()))
    copy_format_1_checkpoint(tmp_path / "out.json.checkpoint", log, **changes)
    FollowerRun(Detector.load(FORMAT_1 / "site.model"), [log], tmp_path / "out.json", include_all=True).stop()
    lines = [line["rnn_adv"] for line in read_json_lines(tmp_path / "out.json") if "group" not in line["rnn_adv"]]
    expected = pl.read_csv(FORMAT_1 / "scores.csv")[89:]
    assert [line["row"] for line in lines] == expected["row"].to_list()
    assert [line["score"] for line in lines] == pytest.approx(expected["score"].to_list(), abs=1e-4)
