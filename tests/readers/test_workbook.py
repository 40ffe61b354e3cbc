"""A workbook gives all its records or names the sheet, and its memory follows its cells."""

import io
import re
import zipfile

import pytest

from rnn_adv import InputError, read
from rnn_adv.readers import workbook
from tests.support.table_formats import format_workbook

HEADER = ["bytes", "rate", "proto", "verdict"]
RECORDS = [[7 * index % 40, index / 4, "tcp", "attack" if index % 2 else "normal"] for index in range(40)]


def read_workbook(tmp_path, content):
    (tmp_path / "flows.xlsx").write_bytes(content)
    return read(tmp_path / "flows.xlsx")


def rewrite_sheet(content, pattern, replacement):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(
                name, re.sub(pattern, replacement, source.read(name)) if "sheet1" in name else source.read(name)
            )
    return output.getvalue()


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *RECORDS[:20]],
        [[*HEADER, "note"], *([*record, "seen"] for record in RECORDS[:20])],
        [HEADER[::-1][:3], RECORDS[0][::-1][:3]],
        RECORDS[:1],
    ],
    ids=["same columns", "one more column", "fewer columns", "no header"],
)
def test_a_second_sheet_of_records_is_named(rows, tmp_path):
    with pytest.raises(InputError, match="sheets 'Mon' and 'Tue' both hold a table"):
        read_workbook(tmp_path, format_workbook({"Mon": [HEADER, *RECORDS], "Tue": rows}))


def test_a_sheet_of_notes_is_skipped_by_name(tmp_path, caplog):
    notes = [["column", "meaning"], ["bytes", "sent"], ["rate", "per second"]]
    assert len(read_workbook(tmp_path, format_workbook({"Notes": notes, "Mon": [HEADER, *RECORDS], "Blank": []}))) == 40
    assert "read sheet 'Mon', and skipped 3 row(s) of 'Notes'" in caplog.text


@pytest.mark.parametrize("reference", ["Z1048576", "XFD1048576", "XFD900"])
@pytest.mark.parametrize("block_size", [workbook._XML_BLOCK_BYTES, 1000])
def test_a_distant_cell_is_refused_before_it_is_allocated(reference, block_size, tmp_path, monkeypatch):
    monkeypatch.setattr("fastexcel.read_excel", lambda content: pytest.fail("the sheet was loaded"))
    monkeypatch.setattr(workbook, "_XML_BLOCK_BYTES", block_size)
    content = format_workbook({"Mon": [HEADER, *RECORDS]}, {reference: "x"})
    with pytest.raises(InputError, match=f"only 165 filled cells but extends to cell {reference};"):
        read_workbook(tmp_path, rewrite_sheet(content, rb'<dimension ref="[^"]*"', b'<dimension ref="A1:D41"'))


def test_cells_without_references_are_measured_too(tmp_path):
    content = format_workbook({"Mon": [HEADER, *RECORDS]}, {"A1048576": "x"})
    with pytest.raises(InputError, match="extends to cell D1048576"):
        read_workbook(tmp_path, rewrite_sheet(content, rb'<c r="\w+"', b"<c"))


def test_formatting_far_from_the_table_is_ignored(tmp_path):
    assert len(read_workbook(tmp_path, format_workbook({"Mon": [HEADER, *RECORDS]}, {"XFD1048576": None}))) == 40


def test_another_zip_archive_is_named(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("flows.csv", "bytes,label\n1,normal\n")
    with pytest.raises(InputError, match="zip archive is not an xlsx workbook"):
        read_workbook(tmp_path, content.getvalue())
