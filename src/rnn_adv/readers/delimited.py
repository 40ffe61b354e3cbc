"""Delimited text. Polars parses well-formed blocks; the `csv` module locates the malformed rows in the others."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import polars as pl

from rnn_adv.errors import InputError
from rnn_adv.readers.layout import SAMPLE_ROW_COUNT, NumberedRow, detect_layout, is_repeated_header, log_titles
from rnn_adv.readers.numbers import detect_decimal_mark
from rnn_adv.readers.table import Chunk, ColumnSelection, check_width
from rnn_adv.readers.text import Block
from rnn_adv.text import looks_numeric

_SAMPLE_CHARACTERS = 1 << 20
_MAX_QUOTED_LINES = 100  # of one cell


@dataclass(kw_only=True)
class Delimited:
    name: str
    separator: str  # a space also stands for a run of spaces
    header: list[str] | None
    width: int
    skip: int  # the number of lines above the first record
    decimal: str | None = "."
    quote: str | None = '"'
    comment: str | None = None
    unset: str | None = None  # the marker of a missing number
    preamble: Counter[str] = field(default_factory=Counter)  # those `skip` lines by reason, without the header
    integer_columns: set[int] = field(default_factory=set)  # so far; integers parse faster than floats

    @classmethod
    def sniff(cls, text: str, name: str) -> Delimited:
        """Detect the separator, the header and the decimal mark from `text`, the first block of the file `name`."""
        head = text[: text.find("\n", _SAMPLE_CHARACTERS) + 1 or None]
        lines = list(islice(re.finditer(r"(?m)^[^\S\n]*\S.*\n", head), SAMPLE_ROW_COUNT))
        sample = head[: lines[-1].end()] if lines else ""
        separator, rows = _detect_separator(sample, name)
        if not rows:
            raise InputError(f"{name}: the file is empty")
        check_width(name, _get_modal_width(rows)[0])
        layout = detect_layout(rows)
        log_titles(name, layout)
        records = rows[layout.record_start :]
        decimal = detect_decimal_mark(cell for _, cells in records for cell in cells)
        columns = zip(*(cells for _, cells in records), strict=False)
        skip = records[0][0] - 1 if records else sample.count("\n")
        filled_line_count = sum(1 + "".join(cells).count("\n") for _, cells in rows[: layout.record_start])
        return cls(
            name=name,
            separator=separator,
            header=layout.header,
            width=check_width(name, layout.width),
            skip=skip,
            decimal=decimal or ("." if separator == "," else None),
            preamble=+Counter(title=layout.title_count, blank=skip - filled_line_count),
            integer_columns={index for index, cells in enumerate(columns) if all(map(str.isdecimal, cells))},
        )

    def parse(self, block: Block, selection: ColumnSelection) -> Iterator[Chunk]:
        """Yield one chunk with the columns in `selection`."""
        as_strings = dict.fromkeys(selection, False)
        is_ambiguous = self.decimal == "," and b"." in block.data  # Polars would not take a point for a group mark
        chunk = (
            (not is_ambiguous and any(selection.values()) and self._parse_block(block, selection))
            or (not self._may_contain_header(block.text) and self._parse_block(block, as_strings))
            or self._parse_rows(block.text, block.line, selection)
        )
        if block.line == self.skip + 1:
            chunk.skipped += self.preamble
        yield chunk

    def _parse_block(self, block: Block, selection: ColumnSelection) -> Chunk | None:
        """Parse with Polars. Return None unless every line is provably one complete record."""
        data, line_count = block.data, block.line_count
        if not data or (self.comment and ord(self.comment) in data and f"\n{self.comment}" in f"\n{block.text}"):
            return None
        characters = np.frombuffer(data, np.uint8)
        is_separator = characters == ord(self.separator)
        quote = self.quote if self.quote and ord(self.quote) in data else None
        if quote:
            is_separator &= ~np.logical_xor.accumulate(characters == ord(quote))
        if np.count_nonzero(is_separator) != line_count * (self.width - 1):
            return None
        indices = sorted({*selection, self.width - 1})
        null_values = {str(index): self.unset for index, is_numeric in selection.items() if is_numeric and self.unset}
        dtypes = {
            index: pl.Int64 if index in self.integer_columns else pl.Float64
            for index, is_numeric in selection.items()
            if is_numeric
        }
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self.separator,
                quote_char=quote,
                decimal_comma=self.decimal == ",",
                columns=indices,
                null_values=null_values or None,
                schema={str(index): dtypes.get(index, pl.String) for index in range(self.width)},
            )
        except pl.exceptions.PolarsError:
            if pl.Int64 not in dtypes.values():
                return None
            self.integer_columns.clear()
            return self._parse_block(block, selection)
        if len(frame) != line_count:
            return None
        # Since the separator total is correct, a long line implies a short one, whose last cell would be null.
        if frame[:, -1].has_nulls():
            line_ends = np.flatnonzero(characters == ord("\n"))
            separator_counts = np.add.reduceat(is_separator, np.append(0, line_ends[:-1] + 1), dtype=np.int32)
            has_blank_row = frame.select(pl.all_horizontal(pl.all().is_null()).any()).item()
            if has_blank_row or np.any(separator_counts != self.width - 1):
                return None
        return Chunk(dict(zip(indices, frame.get_columns(), strict=True)), block.line + np.arange(line_count))

    def _may_contain_header(self, text: str) -> bool:
        return self.header is not None and max(self.header, key=len).strip().lower() in text.lower()

    def split_rows(self, text: str, line: int) -> Iterator[tuple[int, list[str] | None]]:
        """Yield each row's first line number and its cells, or None for a comment.

        An unbalanced quote affects only its own line.
        """
        lines, offset = text.split("\n")[:-1], 0
        while offset < len(lines):
            content, line_count = lines[offset], 1
            if self.comment and content.startswith(self.comment):
                cells = None
            elif self.quote and self.quote in content:
                cells, line_count = self._split_quoted(lines, offset, _MAX_QUOTED_LINES)
                # Two unbalanced quotes can close each other; the lines that they join then look like whole records.
                separator_counts = [end.count(self.separator) for end in (content, lines[offset + line_count - 1])]
                joins_records = all(
                    count >= max(len(cells) - 1, 3) or count == self.width - 1 > 0 for count in separator_counts
                )
                is_unclosed = line_count == _MAX_QUOTED_LINES or self.width not in (0, len(cells))
                if line_count > 1 and (is_unclosed or joins_records):
                    cells, line_count = self._split_quoted(lines, offset, 1)
            else:
                cells = content.split(self.separator)
                if self.separator == " " and len(cells) != self.width:
                    cells = content.split()
            yield line + offset, cells
            offset += line_count

    def _split_quoted(self, lines: Sequence[str], offset: int, max_line_count: int) -> tuple[list[str], int]:
        """Return the cells of the row that starts at `lines[offset]`, and the number of lines that it spans."""
        source = (lines[index] + "\n" for index in range(offset, min(offset + max_line_count, len(lines))))
        reader = csv.reader(source, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return [lines[offset]], 1

    def _parse_rows(self, text: str, line: int, selection: ColumnSelection) -> Chunk:
        line_numbers, records, malformed, skipped = [], [], [], Counter[str]()
        for line_number, cells in self.split_rows(text, line):
            if cells is None or cells == ["```"]:
                skipped["comment"] += 1
            elif not any(map(str.strip, cells)):
                skipped["blank"] += 1
            elif self.header and is_repeated_header(cells, self.header, f"{self.name}: line {line_number}"):
                skipped["header"] += 1
            elif len(cells) < self.width or any(map(str.strip, cells[self.width :])):
                malformed.append((line_number, f"has {len(cells)} columns where the file has {self.width}"))
            else:
                line_numbers.append(line_number)
                records.append(cells)
        columns = {index: pl.Series([cells[index] for cells in records], dtype=pl.String) for index in selection}
        return Chunk(columns, np.array(line_numbers, np.int64), malformed, skipped)


def _get_modal_width(rows: Sequence[NumberedRow]) -> tuple[int, int]:
    """Return the row width that accounts for the most cells, and the number of `rows` that have it."""
    width_counts = Counter(len(cells) for _, cells in rows)
    return max(width_counts.items(), key=lambda item: item[0] * item[1], default=(1, 0))


def _score_split(rows: Sequence[NumberedRow]) -> float:
    width, row_count = _get_modal_width(rows)
    return row_count * (1 - 1 / width)


def _detect_separator(sample: str, name: str) -> tuple[str, list[NumberedRow]]:
    """Return the separator that splits `sample` most uniformly, and the non-blank rows."""

    def split_sample(separator: str) -> list[NumberedRow]:
        rows = Delimited(name=name, separator=separator, header=None, width=0, skip=0).split_rows(sample, 1)
        return [(line, cells) for line, cells in rows if cells and any(map(str.strip, cells))]

    splits = {separator: split_sample(separator) for separator in "\t;|,"}
    separator = max(splits, key=lambda separator: _score_split(splits[separator]))
    rows = splits[separator]
    # Cells often contain spaces, so a space is the separator only if the best other one is not.
    if _score_split(space_rows := split_sample(" ") if " " in sample else []) > _score_split(rows):
        width, row_count = _get_modal_width(rows)
        cells = [cell for _, cells in space_rows for cell in cells if separator in cell]
        is_decimal_comma = separator == "," and all(cell.count(",") == 1 and looks_numeric(cell) for cell in cells)
        if width == 1 or 2 * row_count < len(rows) or is_decimal_comma:
            return " ", space_rows
    return separator, rows


def sniff_arff(text: str, name: str) -> Delimited:
    """Read the declarations of Weka's ARFF format from `text`, the first block of the file `name`."""
    data_line = re.search(r"(?im)^[ \t]*@data\b.*\n", text)
    if data_line is None:
        raise InputError(f"{name}: this ARFF file has no @data line")
    attribute_pattern = r"""(?im)^[ \t]*@attribute[ \t]+(?:'([^'\n]*)'|"([^"\n]*)"|(\S+))"""
    header = ["".join(groups) for groups in re.findall(attribute_pattern, text[: data_line.start()])]
    if not header:
        raise InputError(f"{name}: this ARFF file declares no @attribute")
    return Delimited(
        name=name,
        separator=",",
        header=header,
        width=check_width(name, len(header)),
        skip=text.count("\n", 0, data_line.end()),
        quote='"' if '"' in text[data_line.end() :] else "'",
        comment="%",
    )
