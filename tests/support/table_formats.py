"""The ways in which people save a table. Each function returns the bytes of a file that holds a frame's records."""

import gzip
import io

import pandas as pd
import polars as pl
import xlsxwriter


def format_lines(frame, **options):
    return frame.write_csv(**options).splitlines()


def join_lines(lines, line_end="\n"):
    return (line_end.join(lines) + line_end).encode()


def format_csv(frame, **options):
    return frame.write_csv(**options).encode()


def format_arff(frame):
    attributes = [
        f"@attribute '{name}' {'string' if dtype == pl.String else 'real'}" for name, dtype in frame.schema.items()
    ]
    records = format_lines(frame, include_header=False)
    return join_lines(["% a comment", "@RELATION 'kdd'", *attributes, "", "@DATA", *records, "% the end"])


def format_workbook(sheets, extra_cells=None):
    """`sheets` maps a name to rows. `extra_cells` maps a reference, such as Z9, to a value on the last sheet."""
    with xlsxwriter.Workbook(content := io.BytesIO(), {"in_memory": True}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        for reference, value in (extra_cells or {}).items():
            sheet.write(reference, value, workbook.add_format({"bold": True}))
    return content.getvalue()


def format_parquet(frame):
    frame.write_parquet(content := io.BytesIO())
    return content.getvalue()


def format_aligned(frame):
    return pd.DataFrame(frame.to_dict(as_series=False)).to_string(index=False).encode()


def group_digits(frame, mark):
    return frame.with_columns(pl.col("src_bytes").map_elements(lambda size: f"{size:,}".replace(",", mark), pl.String))


def number_columns(frame, prefix, start=1):
    return frame.rename({name: f"{prefix}{number}" for number, name in enumerate(frame.columns, start)})


def insert_lines(frame, index, *inserted):
    lines = format_lines(frame)
    return join_lines([*lines[:index], *inserted, *lines[index:]])


FORMATS = {
    "43 columns, no header": lambda frame: format_csv(frame.with_columns(difficulty=21), include_header=False),
    "42 columns, no header": lambda frame: format_csv(frame, include_header=False),
    "43 columns": lambda frame: format_csv(frame.with_columns(difficulty=21)),
    "numbered header": lambda frame: pd.DataFrame(frame.rows()).to_csv(index=False).encode(),
    "Power Query header": lambda frame: format_csv(number_columns(frame.with_columns(difficulty=21), "Column")),
    "Power Query header above the names": lambda frame: insert_lines(
        frame, 0, ",".join(number_columns(frame, "Column").columns)
    ),
    "Power Query workbook": lambda frame: format_workbook(
        {"Data": [number_columns(frame, "Spalte").columns, *frame.rows()]}
    ),
    "R header": lambda frame: format_csv(number_columns(frame, "V"), quote_style="non_numeric"),
    "Spark header": lambda frame: format_parquet(number_columns(frame, "_c", 0)),
    "index column": lambda frame: pd.DataFrame(frame.to_dict(as_series=False)).to_csv().encode(),
    "tabs": lambda frame: format_csv(frame, separator="\t"),
    "spaces": lambda frame: format_csv(frame, separator=" "),
    "spaces, no header": lambda frame: format_csv(frame, separator=" ", include_header=False),
    "spaces and quotes": lambda frame: format_csv(frame.with_columns(note=pl.lit("a b")), separator=" "),
    "spaces and decimal commas": lambda frame: format_csv(frame, separator=" ", decimal_comma=True),
    "aligned columns": format_aligned,
    "semicolons and decimal commas": lambda frame: format_csv(frame, separator=";", decimal_comma=True),
    "quoted decimal commas": lambda frame: format_csv(frame, decimal_comma=True),
    "thousands points": lambda frame: format_csv(group_digits(frame, "."), separator=";", decimal_comma=True),
    "thousands commas": lambda frame: format_csv(group_digits(frame, ",")),
    "all quoted": lambda frame: format_csv(frame, quote_style="always"),
    "space after commas": lambda frame: format_csv(frame).replace(b",", b", "),
    "long notes": lambda frame: format_csv(frame.with_columns(note=pl.lit("word " * 100))),
    "windows": lambda frame: b"\xef\xbb\xbf" + join_lines(format_lines(frame), "\r\n"),
    "old mac": lambda frame: join_lines(format_lines(frame), "\r"),
    "no last line end": lambda frame: format_csv(frame)[:-1],
    "empty rows": lambda frame: b"\n" + insert_lines(frame, 5, "", "  ", "," * 41) + b"\n",
    "title": lambda frame: insert_lines(frame, 0, "Export of 2026-03-01" + "," * 41, "Rows:,60", ""),
    "title, no header": lambda frame: b"My connections\n" + format_csv(frame, include_header=False),
    "units": lambda frame: insert_lines(frame, 1, ",".join(["count"] * frame.width)),
    "trailing separators": lambda frame: format_csv(frame).replace(b"\n", b",\n"),
    "joined files": lambda frame: format_csv(frame[:20]) + b"\xef\xbb\xbf" + format_csv(frame[20:]),
    "names and order": lambda frame: format_csv(
        frame.select(frame.columns[::-1]).rename(lambda name: " " + name.replace("_", "-").title())
    ),
    "letter case": lambda frame: format_csv(frame.with_columns(pl.col(pl.String).str.to_uppercase())),
    "booleans": lambda frame: format_csv(frame.with_columns(pl.col("logged_in").cast(bool))),
    "note over two lines": lambda frame: format_csv(frame.with_columns(note=pl.lit('a "b",\nc'))),
    "gzip": lambda frame: gzip.compress(format_csv(frame)),
    "json lines": lambda frame: frame.write_ndjson().encode(),
    "json lines of text": lambda frame: frame.cast(pl.String).write_ndjson().encode(),
    "arff": format_arff,
    "parquet": format_parquet,
    "xlsx": lambda frame: format_workbook(
        {
            "Notes": [["Exported for the audit"]],
            "Data": [["Connections"], [], frame.columns, *frame.rows()[:9], [], *frame.rows()[9:]],
        }
    ),
}
