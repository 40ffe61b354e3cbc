"""Every row of a table is used, skipped for a stated reason, or unreadable."""

import gzip
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError, read
from rnn_adv.datasets import NSL_KDD
from rnn_adv.loading.records import RecordLoader
from rnn_adv.readers import text
from rnn_adv.readers.accounting import InputCounts
from rnn_adv.readers.opening import open_table
from tests.support.damage import EDITS, apply_edits
from tests.support.table_formats import FORMATS, format_lines, format_workbook, join_lines

# By outcome, functions from a record's cells and the header to the cells that replace the record.
ROW_EDITS = [
    ("used", lambda cells, header: cells),
    ("blank", lambda cells, header: [""] * len(cells)),
    ("blank", lambda cells, header: [""]),
    ("header", lambda cells, header: header),
    ("header", lambda cells, header: [name.upper() for name in header]),
    ("unreadable", lambda cells, header: cells[:9]),
    ("unreadable", lambda cells, header: ["x", *cells[1:]]),
    ("unreadable", lambda cells, header: ['"' + cells[0], *cells[1:]]),
    ("unreadable", lambda cells, header: ["Total", "60"]),
]


def read_counts(path):
    batches, counts = list(RecordLoader(NSL_KDD).read_batches(path)), InputCounts()
    for batch in batches:
        counts.add_counts(batch.counts)
    return batches, counts


@given(
    edits=st.dictionaries(st.integers(1, 28), st.sampled_from(ROW_EDITS), max_size=8),
    separator=st.sampled_from([",", "\t", ";", " ", "xlsx"]),
    title_count=st.integers(0, 2),
    block_size=st.sampled_from([text.BLOCK_SIZE, 2500]),
)
def test_each_row_has_its_expected_outcome(test_frame, tmp_path_factory, edits, separator, title_count, block_size):
    header, *records = (line.split(",") for line in format_lines(test_frame[:30]))
    row_edits = [edits.get(index, ROW_EDITS[0]) for index in range(len(records))]
    rows = [["Export"]] * title_count + [header]
    rows += [edit(cells, header) for cells, (_, edit) in zip(records, row_edits, strict=True)]
    path = tmp_path_factory.getbasetemp() / "edited"
    path.write_bytes(format_workbook({"Data": rows}) if separator == "xlsx" else join_lines(map(separator.join, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_SIZE", block_size)
        batches, counts = read_counts(path)
    outcomes = [outcome for outcome, _ in row_edits]
    actual = Counter(used=counts.used, unreadable=counts.unreadable) + counts.skipped
    assert actual == Counter(outcomes) + Counter(title=title_count)
    error_lines = [error.line for batch in batches for error in batch.errors.values()]
    assert error_lines == [line for line, outcome in enumerate(outcomes, title_count + 2) if outcome == "unreadable"]
    expected = test_frame[:30].filter(np.array(outcomes) == "used").drop("label").rows()
    assert [row for batch in batches for row in batch.records.frame().rows()] == expected


@pytest.mark.parametrize(
    "format_name",
    ["43 columns", "42 columns, no header", "all quoted", "spaces", "json lines", "arff", "gzip", "xlsx", "parquet"],
)
@given(edits=EDITS)
def test_damaged_bytes_give_consistent_counts_or_an_input_error(format_name, test_frame, tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content := apply_edits(FORMATS[format_name](test_frame[:12]), edits))
    with suppress(InputError):
        batches, counts = read_counts(path)
        rows = sorted(row for batch in batches for row in (*batch.records.rows, *batch.errors))
        assert rows == list(range(1, counts.used + counts.unreadable + 1))
        assert all(np.isfinite(batch.records.values).all() for batch in batches)
        if format_name in ("43 columns", "spaces", "gzip") and b'"' not in content:
            lines = (gzip.decompress(content) if format_name == "gzip" else content).splitlines()
            with open_table(path) as table:
                assert counts.total == len(lines) - (table.header is not None)


@given(edits=EDITS)
def test_a_damaged_table_of_unknown_schema_gives_finite_values_or_an_input_error(tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(apply_edits(b"size,kind,note,label\n" + b"1.5,a,x y,normal\n200,b,,dos\n" * 4, edits))
    with suppress(InputError):
        assert np.isfinite(read(path).values).all()


def test_reading_logs_the_counts_only_if_rows_are_skipped(test_frame, tmp_path, caplog):
    header, *records = format_lines(test_frame[:5])
    (clean := tmp_path / "clean.csv").write_bytes(join_lines([header, *records]))
    (joined := tmp_path / "joined.csv").write_bytes(join_lines([header, *records, header, *records]))
    with caplog.at_level("INFO", "rnn_adv"):
        assert (len(read(clean)), len(read(joined))) == (5, 10)
    messages = [message for message in caplog.messages if message.startswith("Input")]
    assert messages == ["Input: 11 line(s): 10 used, 0 unreadable, 1 skipped (header: 1)."]
