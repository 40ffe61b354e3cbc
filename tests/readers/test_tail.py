import gzip
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from pydantic import TypeAdapter

from rnn_adv.readers import log_file, log_index, tail
from rnn_adv.readers.log_index import IndexState, LogIndex
from rnn_adv.readers.log_sources import create_sources
from tests.support.rotation import COMPRESSORS, ROTATIONS, append_text, compress_file, rotate_log

HEADER = "#separator \\x09\n#fields\tts\tuid\tcheck\n"
STATE_ADAPTER = TypeAdapter(IndexState)


def format_lines(start, stop):
    return "".join(f"{1767225600 + number}.5\tC{number:05}\t{number:05}\n" for number in range(start, stop))


class Reader:
    """A tailer that can be restarted from its stored state."""

    def __init__(self, *paths):
        self.paths, self.tailer = list(map(str, paths)), None
        self.start(IndexState())

    def start(self, state):
        if self.tailer:
            self.tailer.index.close()
        self.tailer = tail.LogTailer(LogIndex(create_sources(self.paths), state))
        self.tailer.index.skip_old_archives()

    def get_state(self):
        return STATE_ADAPTER.validate_json(STATE_ADAPTER.dump_json(self.tailer.index.get_state()))

    def restart(self):
        self.start(self.get_state())

    def read_once(self):
        return "".join(chunk.block.text for chunk in self.tailer.read_chunks(force_scan=True))

    def read_records(self):
        return remove_comments("".join(iter(self.read_once, "")))

    def take_errors(self):
        return list(map(str, self.tailer.index.take_errors()))


def remove_comments(text):
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith("#"))


@pytest.fixture
def create_reader(monkeypatch):
    monkeypatch.setattr(tail, "SETTLE_TIMEOUT", 0)
    readers = []
    yield lambda *paths: readers.append(Reader(*paths)) or readers[-1]
    for reader in readers:
        reader.tailer.index.close()


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "conn.log").write_text(HEADER + format_lines(0, 5))
    return path


class RotatingLog(RuleBasedStateMachine):
    """Whatever happens to the files, the records come out once each."""

    @initialize(is_json=st.booleans(), chunk_size=st.sampled_from([50, 1 << 21]), is_directory=st.booleans())
    def create_log(self, is_json, chunk_size, is_directory):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(log_file, "CHUNK_SIZE", chunk_size)
        self.patch.setattr(tail, "SETTLE_TIMEOUT", 0)
        self.directory = Path(tempfile.mkdtemp())
        self.log, self.is_json, self.header = self.directory / "conn.log", is_json, "" if is_json else HEADER
        self.log.write_text(self.header)
        self.expected, self.unwritten, self.archives, self.actual = [], "", [], ""
        self.reader = Reader(self.directory if is_directory else self.log)
        self.save_checkpoint()

    def create_line(self):
        number = len(self.expected)
        record = json.dumps({"ts": 1767225600 + number, "uid": f"C{number:05}", "check": f"{number:05}"})
        self.expected.append(record + "\n" if self.is_json else format_lines(number, number + 1))
        return self.expected[-1]

    @rule(count=st.sampled_from([1, 2, 40]))
    def append_lines(self, count):
        append_text(self.log, self.unwritten + "".join(self.create_line() for _ in range(count)))
        self.unwritten = ""

    @rule(cut=st.integers(17, 21))
    def append_half_line(self, cut):
        line = self.create_line()
        append_text(self.log, self.unwritten + line[:cut])
        self.unwritten = line[cut:]

    @rule(method=st.sampled_from(ROTATIONS))
    def rotate(self, method):
        if method == "rename":
            self.append_lines(bool(self.unwritten))  # a sensor reopens its log between records
        for index in reversed(range(len(self.archives))):  # as logrotate renumbers them
            name = self.archives[index].name.replace(f"log.{index + 1}", f"log.{index + 2}")
            self.archives[index] = self.archives[index].rename(self.directory / name)
        self.archives.insert(0, rotate_log(self.log, method, self.directory / "conn.log.1"))
        append_text(self.log, self.header * (method == "rename"))

    @precondition(lambda self: self.archives)
    @rule(data=st.data(), extension=st.sampled_from(list(COMPRESSORS)), is_observed=st.booleans())
    def compress(self, data, extension, is_observed):
        index = data.draw(st.integers(0, len(self.archives) - 1))
        if (path := self.archives[index]).suffix[1:].isdigit():
            if is_observed:
                content = COMPRESSORS[extension].compress(path.read_bytes())
                path.with_name(f"{path.name}.{extension}").write_bytes(content[: len(content) // 2])
                self.read_all()
            self.archives[index] = compress_file(path, extension)

    @rule(data=st.data(), seconds=st.sampled_from([0, 4_000_000_000]))
    def set_modification_time(self, data, seconds):
        os.utime(data.draw(st.sampled_from([self.log, *self.archives])), (seconds, seconds))

    @rule()
    def read_once(self):
        self.actual += self.reader.read_once()

    @rule()
    def read_all(self):
        self.actual += self.reader.read_records()

    @rule()
    def save_checkpoint(self):
        self.checkpoint = STATE_ADAPTER.dump_json(self.reader.tailer.index.get_state()), self.actual

    @rule(is_clean=st.booleans())
    def restart(self, is_clean):
        if is_clean:
            self.save_checkpoint()
        state, self.actual = self.checkpoint
        self.reader.start(STATE_ADAPTER.validate_json(state))

    def teardown(self):
        if not hasattr(self, "reader"):
            return
        try:
            self.append_lines(1)
            self.read_all()
            assert remove_comments(self.actual).splitlines(keepends=True) == self.expected
            assert not self.reader.take_errors()
        finally:
            self.reader.tailer.index.close()
            self.patch.undo()
            shutil.rmtree(self.directory)


TestRotatingLog = RotatingLog.TestCase
TestRotatingLog.settings = settings(
    max_examples=max(settings().max_examples, 100), stateful_step_count=30, phases=["generate"]
)


def test_archives_older_than_the_first_start_are_skipped_even_when_compressed_later(create_reader, log):
    (small := log.with_name("conn.log.1")).write_text(HEADER + format_lines(100, 110))
    (large := log.with_name("conn.log.2")).write_text(HEADER + format_lines(200, 9000))
    large = compress_file(large)
    shutil.copy(log, log.with_name("conn.log.bak"))
    reader = create_reader(log)
    assert reader.read_records() == format_lines(0, 5)
    compress_file(small, "xz")
    log.with_name("conn.log.3").write_bytes(gzip.decompress(large.read_bytes()))
    reader.restart()
    append_text(log, format_lines(5, 6))
    assert reader.read_records() == format_lines(5, 6)


def test_truncation_without_a_copy_warns_and_starts_over(create_reader, log, caplog):
    reader = create_reader(log)
    reader.read_records()
    log.write_text(format_lines(10, 30))
    assert reader.read_records() == format_lines(10, 30)
    assert "after line 7, and no copy was found" in caplog.text


def test_a_sensor_may_write_to_a_log_that_was_moved_out_of_sight(create_reader, log, caplog):
    reader = create_reader(log)
    reader.read_records()
    moved = rotate_log(log, "rename", log.parent / "old" / "conn.log")
    append_text(log, HEADER + format_lines(10, 12))
    assert reader.read_records() == format_lines(10, 12)
    append_text(moved, format_lines(5, 10))
    assert (reader.read_records(), caplog.text) == (format_lines(5, 10), "")


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_truncated_archive_is_reported_once_and_the_live_log_is_read(create_reader, log, extension):
    reader = create_reader(log)
    reader.read_records()
    reader.restart()
    append_text(log, format_lines(5, 30_000))
    archive = compress_file(rotate_log(log, "rename", log.with_name("conn.log.1")), extension)
    complete = archive.read_bytes()
    archive.write_bytes(complete[: len(complete) * 3 // 4])
    log.write_text(HEADER + format_lines(40_000, 40_003))
    *recovered, _, _, last = reader.read_records().splitlines(keepends=True)
    assert (last, "".join(recovered)) == (format_lines(40_002, 40_003), format_lines(5, 5 + len(recovered)))
    (error,) = reader.take_errors()
    assert error.startswith(f"{archive}: cannot be read past line")
    reader.restart()
    assert (reader.read_records(), reader.take_errors()) == ("", [])
    archive.write_bytes(complete)  # restored from a backup
    assert reader.read_records() == format_lines(5 + len(recovered), 30_000)


def test_a_shorter_log_with_the_same_first_lines_is_another_log(create_reader, log):
    preamble = "".join(f"#comment {number:0100}\n" for number in range(50))
    log.write_text(preamble + format_lines(0, 50))
    reader = create_reader(log)
    reader.read_records()
    rotate_log(log, "copytruncate", log.with_name("conn.log.1"))
    log.write_text(preamble + format_lines(50, 52))
    assert reader.read_records() == format_lines(50, 52)


def test_a_copy_that_ends_before_the_cursor_is_not_read_again(create_reader, log):
    reader = create_reader(log)
    shutil.copy(log, log.with_name("copy"))
    append_text(log, format_lines(5, 8))
    reader.read_records()
    log.with_name("copy").rename(log.with_name("conn.log.1"))
    log.write_text(format_lines(8, 9))
    assert reader.read_records() == format_lines(8, 9)


@pytest.mark.parametrize("ending", ["1767225605.5\tC00005\t00005", "1767225605.5\tC0", "17"])
def test_an_unterminated_last_line_is_not_joined_to_a_whole_record(create_reader, log, ending):
    reader = create_reader(log)
    append_text(log, ending)
    assert reader.read_records() == format_lines(0, 5)
    rotate_log(log, "rename", log.with_name("conn.log.1"))
    log.write_text(format_lines(6, 8))
    assert sorted(reader.read_records().splitlines()) == sorted([ending, *format_lines(6, 8).splitlines()])


@pytest.mark.parametrize("name", ["current", "current/conn.log"])
def test_zeeks_dated_directories_are_searched_after_a_restart(create_reader, tmp_path, name):
    def write_archive(day, file_name, text):
        (tmp_path / day).mkdir(exist_ok=True)
        (tmp_path / day / f"{file_name}.09:00:00-10:00:00.log.gz").write_bytes(gzip.compress(text.encode()))

    (tmp_path / "spool").mkdir()
    (tmp_path / "current").symlink_to("spool")
    (log := tmp_path / "current" / "conn.log").write_text(HEADER + format_lines(10, 12))
    for day in range(1, 4):
        write_archive(f"2026-01-0{day}", "conn", HEADER + format_lines(day, day + 1))
    reader = create_reader(tmp_path / name)
    assert reader.read_records() == format_lines(10, 12)
    reader.restart()
    for day in range(4, 8):
        write_archive(f"2026-01-0{day}", "conn", HEADER + format_lines(5 * day - 10, 5 * day - 5))
    log.write_text(HEADER + format_lines(30, 31))
    assert reader.read_records() == format_lines(12, 31)
    reader.restart()
    assert (reader.read_records(), len(reader.tailer.index.files)) == ("", 3)


@pytest.mark.parametrize(
    ("argument", "pattern"),
    [
        ("eve-2026-01-02.json", "eve-2026-01-0{}.json"),
        ("eve.20260102.json", "eve.2026010{}.json"),
        ("eve-2026-01-02-00:00.json", "eve-2026-01-0{}-00:00.json"),
        ("2026-01-02.json", "2026-01-0{}.json"),
        ("2026-01-02/eve.json", "2026-01-0{}/eve.json"),
        ("eve-%Y-%m-%d.json", "eve-2026-01-0{}.json"),
    ],
)
def test_later_dates_of_a_name_are_read(create_reader, tmp_path, argument, pattern):
    def write_day(day):
        (path := tmp_path / pattern.format(day)).parent.mkdir(exist_ok=True)
        path.write_text(format_lines(day, day + 1))

    for day in (3, 2, 1):
        write_day(day)
    reader = create_reader(tmp_path / argument)
    assert reader.read_records() == format_lines(1 if "%" in argument else 2, 4)
    write_day(4)
    assert reader.read_records() == format_lines(4, 5)


@pytest.mark.parametrize("names", [["eve.json"], ["eve.1.json"], ["eve.1.json", "eve.2.json"], ["."]])
def test_the_files_of_suricatas_threads_are_interleaved_by_time(create_reader, tmp_path, monkeypatch, names):
    monkeypatch.setattr(log_file, "CHUNK_SIZE", 200)
    lines = format_lines(0, 400).splitlines(keepends=True)
    for thread in (1, 2):
        (tmp_path / f"eve.{thread}.json").write_text("".join(lines[thread - 1 : 20 : 2]))
    reader = create_reader(*(tmp_path / name for name in names))
    actual = reader.read_records().splitlines(keepends=True)
    for thread in (1, 2):
        append_text(tmp_path / f"eve.{thread}.json", "".join(lines[19 + thread :: 2]))
    actual += reader.read_records().splitlines(keepends=True)
    assert sorted(actual) == lines
    assert max(abs(index - lines.index(line)) for index, line in enumerate(actual)) < 20


def test_other_logs_beside_a_followed_file_are_not_read(create_reader, log):
    reader = create_reader(log)
    for name in ("conn_long.log", "conn-summary.log", "dns.log", "connection.log"):
        log.with_name(name).write_text(format_lines(10, 12))
    assert reader.read_records() == format_lines(0, 5)


def test_a_missing_log_is_reported(create_reader, log, monkeypatch, caplog):
    monkeypatch.setattr(log_index, "MISSING_LOG_TIMEOUT", 0)
    reader = create_reader(log)
    log.rename(log.with_name("conn.log.1"))
    assert reader.read_records() == format_lines(0, 5)
    assert caplog.text.count("no live log") == 1


def test_a_long_wait_for_the_rest_of_a_line_is_reported(create_reader, log, monkeypatch, caplog):
    monkeypatch.setattr(tail, "IDLE_TIMEOUT", 0)
    caplog.set_level("INFO")
    append_text(log, "17")
    assert create_reader(log).read_records() == format_lines(0, 5)
    assert caplog.text.count("waiting for the rest") == 1


def test_a_log_without_read_permission_is_reported_and_read_later(create_reader, log, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied", path)

    reader = create_reader(log)
    with monkeypatch.context() as patch:
        patch.setattr(log_file, "LogContent", deny_access)  # chmod does not bind root
        assert (reader.read_records(), reader.read_records()) == ("", "")
    assert reader.take_errors() == [f"{log}: Permission denied"]
    assert reader.read_records() == format_lines(0, 5)


def test_descriptors_and_cursors_are_bounded(create_reader, log, monkeypatch):
    monkeypatch.setattr(log_index, "_MAX_ORPHAN_CURSORS", 5)
    monkeypatch.setattr(tail, "IDLE_TIMEOUT", 0)
    reader = create_reader(log)
    for number in range(10, 60):
        reader.read_records()
        log.unlink()
        log.write_text(format_lines(number, number + 1))
    assert len(reader.tailer.index.cursors) <= 7
    assert len(reader.tailer.index.files) <= 2
