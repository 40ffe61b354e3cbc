"""Read the table in an xlsx workbook."""

import io
import logging
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rnn_adv.arrays import Array
from rnn_adv.errors import InputError
from rnn_adv.readers.frames import FrameTable
from rnn_adv.readers.layout import SAMPLE_ROW_COUNT, Layout, NumberedRow, detect_layout, is_repeated_header, log_titles
from rnn_adv.readers.numbers import detect_decimal_mark
from rnn_adv.schema import normalize_name
from rnn_adv.text import looks_numeric

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 1 << 32
# fastexcel allocates every cell of a sheet's bounding box, so the empty cells in those boxes are limited.
MAX_EMPTY_CELLS = 1 << 21
MAX_EMPTY_PER_FILLED_CELL = 20
_XML_BLOCK_BYTES = 1 << 22
_CELL_TAG = r"<(?:\w+:)?c(?:\s[^<>]*[^/<>])?\s?>"  # a self-closing tag only formats an empty cell
_ROW_TAG = re.compile(r"<(?:\w+:)?row(?=[\s>])(?:[^<>]*?\sr=[\"'](\d{1,18}))?")


@dataclass(frozen=True)
class _Sheet:
    name: str
    frame: pl.DataFrame  # the non-blank rows, as strings
    row_numbers: Array  # shape (len(frame),), from 1
    sample: list[NumberedRow]
    layout: Layout

    @property
    def cell_count(self) -> int:
        return len(self.frame) * sum(map(bool, self.sample[-1][1]))

    def holds_records_like(self, other: _Sheet) -> bool:
        """Return whether this sheet has at least half of `other`'s column names or, unnamed, of its columns."""
        records = self.sample[self.layout.record_start :]
        if self.layout.header and other.layout.header:
            names, other_names = (set(map(normalize_name, sheet.layout.header or ())) - {""} for sheet in (self, other))
            return bool(records) and 2 * len(names & other_names) >= len(other_names)
        has_numbers = any(looks_numeric(cell) for _, cells in records for cell in cells)
        return has_numbers and 2 * self.layout.width > other.layout.width


def open_workbook(content: bytes, name: str) -> FrameTable:
    """Return the largest sheet of the workbook `content`. `name` identifies the file in messages.

    A second sheet with similar records is an `InputError`: it may continue the first, or be its test set. Other
    sheets, such as notes, are skipped with a warning that names them.
    """
    sheets = _load_sheets(content, name)
    if not sheets:
        raise InputError(f"{name}: the file is empty")
    sheet, *other_sheets = sorted(sheets, key=lambda sheet: -sheet.cell_count)
    for other in other_sheets:
        if other.holds_records_like(sheet):
            raise InputError(
                f"{name}: sheets {sheet.name!r} and {other.name!r} both hold a table; save each as its own file"
            )
        log.warning("%s: read sheet %r, and skipped %d row(s) of %r", name, sheet.name, len(other.frame), other.name)
    frame, layout, row_numbers = sheet.frame, sheet.layout, sheet.row_numbers
    log_titles(name, layout)
    is_record = np.arange(len(frame)) >= layout.record_start
    if layout.header:
        longest = max(range(len(layout.header)), key=lambda index: len((layout.header or [])[index]))
        is_name = frame[:, longest].str.strip_chars().str.to_lowercase().is_in(list(map(str.lower, layout.header)))
        for index in np.flatnonzero(is_record & is_name.to_numpy()).tolist():
            location = f"{name}: row {row_numbers[index]}"
            is_record[index] = not is_repeated_header(frame.row(index), layout.header, location)
    if not is_record.any():
        raise InputError(f"{name}: the file holds no records")
    skipped = {
        "title": layout.title_count,
        "blank": int(row_numbers[-1]) - len(frame),
        "header": int(np.sum(~is_record)) - layout.record_start,
        "other sheet": sum(len(other.frame) for other in other_sheets),
    }
    return FrameTable.from_columns(
        name,
        layout.header,
        frame.filter(is_record).get_columns(),
        lines=row_numbers[is_record],
        skipped=+Counter(skipped),
        decimal=detect_decimal_mark(cell for _, cells in sheet.sample[layout.record_start :] for cell in cells),
    )


def _load_sheets(content: bytes, name: str) -> list[_Sheet]:
    """Return the sheets that are not blank."""
    import fastexcel

    try:
        _check_size(zipfile.ZipFile(io.BytesIO(content)), name)
        reader = fastexcel.read_excel(content)
        frames = {
            sheet_name: pl.DataFrame(reader.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string"))
            for sheet_name in reader.sheet_names
        }
    except InputError:
        raise
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{name}: not a readable xlsx workbook ({str(error).partition('\n')[0]})") from None
    sheets = []
    for sheet_name, frame in frames.items():
        if not frame.width:
            continue
        frame = frame.fill_null("")
        indices = np.flatnonzero(frame.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series())
        if len(indices):
            frame = frame[indices]
            sample = [
                (int(index) + 1, list(cells))
                for index, cells in zip(indices, frame.head(SAMPLE_ROW_COUNT).rows(), strict=False)
            ]
            sheets.append(_Sheet(sheet_name, frame, indices + 1, sample, detect_layout(sample)))
    return sheets


def _check_size(archive: zipfile.ZipFile, name: str) -> None:
    """Refuse a workbook that would take far more memory than its cells need, before fastexcel allocates it."""
    if not any(path.lower().endswith("workbook.xml") for path in archive.namelist()):
        raise InputError(f"{name}: this zip archive is not an xlsx workbook; extract it, or save it as xlsx or CSV")
    if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise InputError(f"{name}: the workbook unpacks to more than the limit of 4 GiB")
    extents = {entry.filename: _measure_sheet(_read_xml_blocks(archive, entry)) for entry in archive.infolist()}
    filled_count = sum(count for count, _, _ in extents.values())
    empty_counts = {path: height * width - count for path, (count, height, width) in extents.items()}
    if sum(empty_counts.values()) > max(MAX_EMPTY_CELLS, MAX_EMPTY_PER_FILLED_CELL * filled_count):
        path = max(empty_counts, key=lambda path: empty_counts[path])
        count, height, width = extents[path]
        raise InputError(
            f"{name}: {path.rpartition('/')[2].removesuffix('.xml')} has only {count:,} filled cells but extends to "
            f"cell {_format_column_letters(width)}{height}; delete the cells outside the table, or save it as CSV"
        )


def _read_xml_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[str]:
    """Yield the text of `entry` in blocks that end between rows."""
    remainder = ""
    with archive.open(entry) as stream:
        while block := stream.read(_XML_BLOCK_BYTES):
            text = remainder + block.decode("latin-1")
            end = text.rfind("row>")
            end = end + len("row>") if end >= 0 else max(text.rfind("<"), len(text) - _XML_BLOCK_BYTES)
            yield text[:end]
            remainder = text[end:]
    yield remainder


def _measure_sheet(blocks: Iterator[str]) -> tuple[int, int, int]:
    """Return the filled cell count, last row and last column. The `dimension` element may be wrong or absent."""
    filled_count = height = width = 0
    for text in blocks:
        tags = pl.Series([text]).str.extract_all(_CELL_TAG)[0]
        if not len(tags):
            continue
        filled_count += len(tags)
        references = tags.str.extract_groups(r"""\sr=["']([A-Za-z]{1,8})(\d{1,18})""").struct.unnest()
        letters, rows = references.drop_nulls().get_columns()
        height = max(height, int(rows.cast(pl.Int64).to_numpy().max(initial=0)))
        width = max(width, 0, *map(_parse_column_letters, letters.unique()))
        if len(rows) < len(tags):  # a cell without a reference follows the previous one
            parts = _ROW_TAG.split(text)
            for number in parts[1::2]:
                height = max(height, int(number)) if number else height + 1
            width = max(width, *(len(re.findall(r"<(?:\w+:)?c[\s/>]", row)) for row in parts[::2]))
    return filled_count, height, width


def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))


def _format_column_letters(number: int) -> str:
    return _format_column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""
