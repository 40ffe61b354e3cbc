import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from rnn_adv import InputError
from rnn_adv.monitoring import follow
from rnn_adv.readers import tail
from tests.support.following import FollowerRun, read_json_lines
from tests.support.rotation import COMPRESSORS, ROTATIONS, append_text, compress_file, rotate_log
from tests.support.waiting import wait_until

SCANNER = "10.0.1.66"


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(tail, "SETTLE_TIMEOUT", 0)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "conn.log"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "alerts.json"


def list_uids(records):
    return [record.split("\t")[1] for record in records]


def convert_to_json(header, records):
    names = next(line for line in header.splitlines() if line.startswith("#fields")).split("\t")[1:]
    rows = (dict(zip(names, record.rstrip("\n").split("\t"), strict=True)) for record in records)
    return [json.dumps({key: value for key, value in row.items() if value != "-"}) + "\n" for row in rows]


def test_every_record_is_scored_once_through_rotations_stops_and_kills(site, conn_log, tmp_path):
    header, records = conn_log[0], sorted(conn_log[1])  # by start time, which then orders even logs of one record
    (tmp_path / "whole.log").write_text(header + "".join(records))
    scores = site.detect(tmp_path / "whole.log").select("flow_id", "score").rows()

    class FollowedLog(RuleBasedStateMachine):
        @initialize(is_json=st.booleans(), is_directory=st.booleans())
        def start(self, is_json, is_directory):
            self.directory = Path(tempfile.mkdtemp())
            self.log, self.output = self.directory / "conn.log", self.directory / "alerts.json"
            self.header, self.records = ("", convert_to_json(header, records)) if is_json else (header, records)
            self.names, self.archives = [self.directory if is_directory else self.log], []
            self.log.write_text(self.header)
            self.record_count, self.unwritten, self.run = 0, "", None
            self.append_lines(1)
            self.restart()

        @rule(count=st.sampled_from([1, 25]))
        def append_lines(self, count):
            append_text(self.log, self.unwritten + "".join(self.records[self.record_count :][:count]))
            self.record_count, self.unwritten = self.record_count + count, ""

        @rule(cut=st.integers(1, 70))
        def append_half_line(self, cut):
            self.append_lines(1)
            line = self.records[self.record_count]
            append_text(self.log, line[:cut])
            self.record_count, self.unwritten = self.record_count + 1, line[cut:]

        @rule(method=st.sampled_from(ROTATIONS))
        def rotate(self, method):
            if method == "rename":
                self.append_lines(1)
            self.archives.append(rotate_log(self.log, method, self.directory / f"conn.log.{99 - len(self.archives)}"))
            append_text(self.log, self.header * (method == "rename"))

        @precondition(lambda self: self.archives)
        @rule(data=st.data(), extension=st.sampled_from(list(COMPRESSORS)), seconds=st.sampled_from([0, 2**32]))
        def compress(self, data, extension, seconds):
            if (path := data.draw(st.sampled_from(self.archives))).exists():
                os.utime(compress_file(path, extension), (seconds, seconds))

        @rule(saves_checkpoint=st.booleans())
        def restart(self, saves_checkpoint=False):
            self.run = self.run or FollowerRun(site, self.names, self.output, include_all=True)
            self.run.catch_up()
            if saves_checkpoint:
                self.run.follower.save_checkpoint()

        @precondition(lambda self: self.run)
        @rule()
        def stop(self):
            run, self.run = self.run, None
            assert not run.stop().has_unreadable_input

        @precondition(lambda self: self.run)
        @rule(is_mid_write=st.booleans())
        def kill(self, is_mid_write):
            size = self.output.stat().st_size
            self.run.catch_up().kill()
            self.run = None
            if is_mid_write and self.output.stat().st_size > size:
                os.truncate(self.output, self.output.stat().st_size - 9)

        def teardown(self):
            if hasattr(self, "run"):
                self.append_lines(1)
                self.restart()
                self.stop()
                actual = [(line["uid"], line["rnn_adv"]["score"]) for line in read_json_lines(self.output)]
                assert actual == scores[: self.record_count]
                shutil.rmtree(self.directory)

    # Shrinking a failure would take minutes.
    example_count = settings().max_examples // 2
    run_state_machine_as_test(
        FollowedLog, settings=settings(max_examples=example_count, stateful_step_count=20, phases=[Phase.generate])
    )


def test_a_first_start_after_copytruncate_takes_the_header_from_an_archive(site, conn_log, log, output):
    header, records = conn_log
    log.write_text(header + "".join(records[:10]))
    compress_file(rotate_log(log, "copytruncate", log.with_name("conn.log.1")), "xz")
    append_text(log, "".join(records[10:20]))
    FollowerRun(site, [log], output, include_all=True).stop()
    assert [line["uid"] for line in read_json_lines(output)] == list_uids(records[10:20])


def test_a_header_that_changes_in_mid_log_holds_after_a_restart(site, conn_log, log, output):
    def swap_columns(line):
        cells, start = line.split("\t"), line.startswith("#")
        if len(cells) > 5:
            cells[start], cells[start + 1] = cells[start + 1], cells[start]
        return "\t".join(cells)

    header, records = conn_log
    swapped = "".join(map(swap_columns, header.splitlines(keepends=True)))
    for text in (header[:30], header[30:], records[0], swapped, swap_columns(records[1]), swap_columns(records[2])):
        append_text(log, text)
        assert not FollowerRun(site, [log], output, include_all=True).stop().has_unreadable_input
    assert [line["uid"] for line in read_json_lines(output)] == list_uids(records[:3])


@pytest.mark.parametrize("has_header", [False, True])
def test_a_table_is_followed_through_both_kinds_of_rotation(standard, test_frame, tmp_path, output, has_header):
    header, *records = test_frame[:30].write_csv().splitlines(keepends=True)
    (log := tmp_path / "records.csv").write_text(header * has_header + "".join(records[:5]))
    for number, method in enumerate(["rename", "copytruncate", "rename", None], 1):
        FollowerRun(standard, [log], output, include_all=True).stop()
        if method:
            append_text(log, records[5 * number])
            rotate_log(log, method, log.with_name(f"records.csv.{number}"))
            append_text(log, header * (has_header and method == "rename") + "".join(records[5 * number + 1 :][:4]))
    scores = [line["rnn_adv"]["score"] for line in read_json_lines(output)]
    assert scores == standard.detect(test_frame[:20])["score"].to_list()


def test_a_backlog_may_bring_a_new_category_in_every_line(standard, train_frame, tmp_path, output):
    frame = pl.concat([train_frame] * 3).with_columns(service=pl.format("new{}", pl.int_range(12_000)))
    frame.write_csv(log := tmp_path / "records.csv")
    assert FollowerRun(standard, [log], output, include_all=True).stop().record_count == 12_000
    assert read_json_lines(output)[-1]["rnn_adv"]["row"] == 12_000


def test_a_log_without_any_record_to_score_is_reported(site, log, output, caplog):
    log.write_text('{"timestamp": "2026-01-01T00:00:00.000000+0000", "event_type": "stats"}\n')
    FollowerRun(site, [log], output).stop()
    assert "no connection, DNS or TLS records, only stats records" in caplog.text


def test_bad_files_are_reported_and_do_not_stop_the_others(site, conn_log, log, output, caplog):
    header, records = conn_log
    log.write_text(header + records[0])
    run = FollowerRun(site, [log.parent], output, include_all=True).catch_up()
    log.with_name("stderr.log").write_text("listening on eth0\n")
    log.with_name("trace.bin").write_bytes(bytes(range(1, 256)) * 3 + bytes(100))
    log.with_name("dns.log").write_text("not a log\nat all\n")
    archive = compress_file(Path(shutil.copy(log, log.with_name("ssl.log.1"))))
    archive.write_bytes(archive.read_bytes()[:12])
    append_text(log, "x" * 9_000_000 + "\n" + records[1])
    inputs = run.stop().inputs
    assert (inputs["line"].used, inputs["line"].unreadable, inputs["file"].unreadable) == (2, 3, 1)
    first, overlong, second = read_json_lines(output)
    assert [first["uid"], second["uid"], second["rnn_adv"]["row"]] == [*list_uids(records[:2]), 3]
    assert "is longer than" in overlong["rnn_adv"]["problem"]
    errors = "\n".join(record.getMessage() for record in caplog.records if record.levelname == "ERROR")
    assert ("dns.log" in errors, "ssl.log.1.gz" in errors, "stderr.log" in errors) == (True, True, False)


def test_a_model_that_does_not_fit_is_refused_and_skips_nothing(site, standard, conn_log, log, output, caplog):
    header, records = conn_log
    log.write_text(header + records[0])
    with pytest.raises(InputError, match="train a model that fits"):
        FollowerRun(standard, [log], output, include_all=True).stop()
    run = FollowerRun(site, [log], output, include_all=True).catch_up()
    run.follower.reload(lambda: (standard, None, None))
    append_text(log, records[1])
    run.stop()
    assert "reload failed" in caplog.text
    with pytest.raises(InputError, match="train a model that fits"):
        FollowerRun(standard, [log], output, include_all=True)
    assert [line["uid"] for line in read_json_lines(output)] == list_uids(records[:2])


def test_a_restart_with_another_model_keeps_the_reasons_of_pending_alerts(site, conn_log, log, tmp_path):
    other = type(site).load(Path(__file__).parent.parent / "fixtures" / "checkpoint-1" / "site.model")
    log.write_text(conn_log[0] + "".join(conn_log[1]))
    for name, detector in (("same.json", site), ("other.json", other)):
        run = FollowerRun(site, [log], tmp_path / name).catch_up()
        run.follower.save_checkpoint()
        run.kill()
        assert not read_json_lines(tmp_path / name)
        FollowerRun(detector, [log], tmp_path / name).stop()
    expected, actual = (
        [line["rnn_adv"]["reasons"] for line in read_json_lines(tmp_path / name)]
        for name in ("same.json", "other.json")
    )
    assert actual == expected != []


@pytest.mark.parametrize("method", ["rename", "copytruncate"])
def test_a_rotated_csv_output_gets_its_header_again(site, conn_log, log, tmp_path, method):
    header, records = conn_log
    log.write_text(header + "".join(records[:5]))
    run = FollowerRun(site, [log], output := tmp_path / "alerts.csv", include_all=True).catch_up()
    archive = rotate_log(output, method, tmp_path / "alerts.csv.1")
    append_text(log, "".join(records[5:9]))
    run.stop()
    assert pl.concat(map(pl.read_csv, (archive, output)))["flow_id"].to_list() == list_uids(records[:9])


def test_a_followed_directory_gives_the_incidents_of_a_batch_run(incident_site, conn_log, log, output, cli):
    header, records = conn_log
    log.write_text(header + "".join(records[:400]))
    query = {"ts": 1767258010.0, "id.orig_h": "10.0.1.7", "id.resp_h": "10.0.0.53", "id.resp_p": 53, "proto": "udp"}
    log.with_name("dns.log").write_text(json.dumps(query | {"trans_id": 1, "query": "example.org"}) + "\n")
    assert FollowerRun(incident_site, [log.parent], output).stop().inputs["line"].used == 401
    append_text(log, "".join(records[400:]))
    FollowerRun(incident_site, [log.parent], output).stop()
    incident_site.save(model := output.with_name("model"))
    expected = {
        line["rnn_adv"]["id"]: line["rnn_adv"]["total"]
        for line in map(json.loads, cli("detect", model, log.parent).out.splitlines())
    }
    totals = {line["rnn_adv"]["id"]: line["rnn_adv"]["total"] for line in read_json_lines(output)}
    assert totals.items() >= expected.items()
    assert max(expected.values()) >= 290


def test_the_checkpoint_interval_grows_with_its_cost(site, log, output, monkeypatch):
    log.touch()
    run = FollowerRun(site, [log], output)
    with monkeypatch.context() as patch:
        patch.setattr(follow, "time", type("Clock", (), {"monotonic": iter([0, 0.001, 10, 13]).__next__}))
        assert (run.follower.save_checkpoint(), run.follower.save_checkpoint()) == (2, 60)
    run.kill()


def test_standard_input_is_scored_as_in_a_batch_run(site, input_directory):
    command = [sys.executable, "-m", "rnn_adv", "detect", input_directory / "site.model", "-", "--all", "--follow"]
    content = (input_directory / "today.log").read_bytes().rstrip()
    lines = subprocess.run(command, input=content, capture_output=True, check=True).stdout.splitlines()
    expected = site.detect(input_directory / "today.log")["score"].to_list()
    assert [json.loads(line)["rnn_adv"]["score"] for line in lines] == expected


def test_a_process_alerts_at_once_reloads_on_sighup_and_flushes_on_sigint(site, conn_log, input_directory, log, output):
    header, records = conn_log
    scan_rows = site.detect(input_directory / "today.log").filter("alert", src_ip=SCANNER)["row"]
    site.save(model := output.with_name("site.model"))
    (allow_list := output.with_name("allow.txt")).write_text("192.0.2.1\n")
    log.write_text(header + "".join(records[: scan_rows[0]]))
    command = [sys.executable, "-m", "rnn_adv", "detect", model, log, "--follow", "--allow", allow_list, "-o", output]

    def reload(message):
        count = messages.read_text().count(message)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: messages.read_text().count(message) > count)

    def list_scan_alerts():
        return [line["rnn_adv"] for line in read_json_lines(output) if line["src_ip"] == SCANNER]

    with open(messages := output.with_name("stderr"), "w") as stream:
        process = subprocess.Popen(command, stderr=stream)
    try:
        wait_until(list_scan_alerts)
        allow_list.write_text("src tcp\n")
        append_text(log, "".join(records[scan_rows[0] : scan_rows[20]]))
        reload("reload failed")
        reload("reload failed")  # the lines above have been read between the two
        allow_list.write_text(f"src {SCANNER}\n")
        replace(site, scorer=replace(site.scorer, threshold=-1e9)).save(model)
        reload("Reloaded")
        append_text(log, "".join(records[scan_rows[20] :]))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
    assert [(alert["count"], alert["total"]) for alert in list_scan_alerts()] == [(1, 1), (20, 21)]
    other_count = sum(line["rnn_adv"]["count"] for line in read_json_lines(output) if line["src_ip"] != SCANNER)
    assert other_count >= sum(record.split("\t")[2] != SCANNER for record in records[scan_rows[20] :]) > 100
