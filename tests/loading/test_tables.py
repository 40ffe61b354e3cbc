"""However a table was saved, it gives the same records, or a message that names the cause."""

import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError
from rnn_adv.datasets import NSL_KDD
from rnn_adv.loading.records import RecordLoader, load_records
from rnn_adv.readers import text
from tests.support.table_formats import FORMATS, format_lines, join_lines


@pytest.fixture(scope="module")
def clean_frame(test_frame):
    return test_frame.head(60)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("block_size", [text.BLOCK_SIZE, 2500])
def test_every_format_gives_the_same_records(format_name, block_size, clean_frame, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", block_size)
    (tmp_path / "data").write_bytes(FORMATS[format_name](clean_frame))
    records, expected = load_records(tmp_path / "data", NSL_KDD, "required"), load_records(clean_frame, NSL_KDD)
    assert records.frame().equals(clean_frame.drop("label"))
    assert records.rows.tolist() == list(range(1, 61))
    assert np.array_equal(records.get_class_codes(NSL_KDD.classes), expected.get_class_codes(NSL_KDD.classes))


def test_frames_mappings_and_several_files(clean_frame, tmp_path):
    clean_frame[:25].drop("label").write_csv(tmp_path / "a.csv", include_header=False)
    clean_frame[25:].write_parquet(tmp_path / "b.parquet")
    frame = pd.DataFrame(clean_frame.to_dict(as_series=False))
    for data in (
        [tmp_path / "a.csv", tmp_path / "b.parquet"],
        frame,
        frame.astype({"flag": "category"}),
        clean_frame.to_dicts(),
        clean_frame.lazy(),
    ):
        assert load_records(data, NSL_KDD).frame().equals(clean_frame.drop("label"))
    assert len(load_records(clean_frame.clear(), NSL_KDD)) == 0


def test_standard_input(standard, input_directory):
    command = [
        sys.executable,
        "-m",
        "rnn_adv",
        "detect",
        input_directory / "standard.model",
        "-",
        "--all",
        "--format",
        "csv",
    ]
    output = subprocess.run(
        command, input=gzip.compress((input_directory / "test.csv").read_bytes()), capture_output=True, check=True
    ).stdout
    assert pl.read_csv(output)["score"].equals(standard.detect(input_directory / "test.csv")["score"])


def test_labels_in_any_spelling(clean_frame):
    spellings = ["normal.", "Normal", "anomaly", "apache2", "dos", "HTTPTUNNEL", "snmpguess"]
    records = load_records(clean_frame[:7].with_columns(label=pl.Series(spellings)), NSL_KDD)
    assert records.get_class_codes(NSL_KDD.classes).tolist() == [0, 0, -1, 1, 1, 4, 3]
    with pytest.raises(InputError, match="row 2, field label: 'gremlin' is no known label"):
        load_records(clean_frame[:2].with_columns(label=pl.Series(["dos", "gremlin"])), NSL_KDD)


def replace_cell(lines, line, column, cell):
    cells = lines[line - 1].split(",")
    cells[column] = cell
    return [*lines[: line - 1], ",".join(cells), *lines[line:]]


INVALID_FILES = {
    "the file is empty": lambda lines: b"",
    "holds no records": lambda lines: join_lines(lines[:1]),
    "line 61 has 9 columns where the file has 42": lambda lines: join_lines(
        [*lines[:-1], ",".join(lines[-1].split(",")[:9])]
    ),
    "line 1 has 3 columns": lambda lines: join_lines(["0,tcp,http", *lines[1:]]),
    "line 7, field src_bytes: '12x' is not a finite number": lambda lines: join_lines(replace_cell(lines, 7, 4, "12x")),
    "line 7, field count: 'nan'": lambda lines: join_lines(replace_cell(lines, 7, 22, "NaN")),
    "line 7, field count: 'inf'": lambda lines: join_lines(replace_cell(lines, 7, 22, "inf")),
    "line 7, field service: is empty": lambda lines: join_lines(replace_cell(lines, 7, 2, "")),
    "field flag: '3' is a numeric code": lambda lines: join_lines(replace_cell(lines, 2, 3, "3")),
    "lacks 1 of the 41 fields of nsl-kdd: hot": lambda lines: join_lines(replace_cell(lines, 1, 9, "warm")),
    "are both hot, and differ": lambda lines: join_lines([lines[0] + ",hot", *(line + ",99" for line in lines[1:])]),
    "columns in another order": lambda lines: join_lines([*lines, ",".join(lines[0].split(",")[::-1])]),
    "no header and 3 column": lambda lines: b"1,2,3\n4,5,6\n",
    "not UTF-8 text": lambda lines: "\n".join(lines).encode("utf-16"),
    "cannot be read|end-of-stream": lambda lines: gzip.compress(join_lines(lines))[:-40],
    "damaged Parquet": lambda lines: b"PAR1" + bytes(50),
    "one JSON array": lambda lines: b'[{"duration": 0}]',
    "line 3 is longer than the limit": lambda lines: join_lines([*lines[:2], "9" * (text.MAX_LINE + 5)]),
    "columns; the limit is 20,000": lambda lines: join_lines(["1," * 30_000] * 2),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_errors_name_the_cause(message, clean_frame, tmp_path):
    (tmp_path / "bad.csv").write_bytes(INVALID_FILES[message](format_lines(clean_frame)))
    with pytest.raises(InputError, match=f"bad.csv: .*({message})"):
        load_records(tmp_path / "bad.csv", NSL_KDD)


def test_an_ambiguous_comma_is_not_guessed(clean_frame, tmp_path):
    whole = clean_frame.with_columns(pl.col(pl.Float64).round().cast(int), src_bytes=pl.lit("1,234"))
    whole.write_csv(tmp_path / "a.tsv", separator="\t")
    with pytest.raises(InputError, match="src_bytes: '1,234' is ambiguous"):
        load_records(tmp_path / "a.tsv", NSL_KDD)


corruptions = st.sampled_from(
    [
        lambda line: line + ",1",
        lambda line: line.rpartition(",")[0],
        lambda line: "x" + line,
        lambda line: '"' + line,
        lambda line: line[:9],
    ]
)


@given(st.dictionaries(st.integers(2, 60), corruptions, max_size=6))
def test_damaged_lines_are_reported_and_all_others_keep_their_row_numbers(clean_frame, tmp_path_factory, damaged):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(join_lines(damaged.get(row, str)(line) for row, line in enumerate(format_lines(clean_frame))))
    (batch,) = RecordLoader(NSL_KDD).read_batches(path)
    assert {row: error.line for row, error in batch.errors.items()} == {row: row + 1 for row in damaged}
    assert batch.records.rows.tolist() == [row for row in range(1, 61) if row not in damaged]
    assert batch.records.frame().equals(clean_frame.drop("label")[batch.records.rows - 1])
