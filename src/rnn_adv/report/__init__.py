"""Reports: pages of tables and plots, built from results and rendered as HTML."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from rnn_adv.csv_output import write_rows
from rnn_adv.files import PathLike
from rnn_adv.report.directory import write_report_directory
from rnn_adv.report.page import Page


def write_report(
    results: dict[str, Any],
    build_page: Callable[[dict[str, Any]], Page],
    output_directory: PathLike,
    frames: Mapping[str, pl.DataFrame] | None = None,
) -> Path:
    """Write results.json, report.html, each plot as PNG and SVG, and each table as CSV and LaTeX.

    `build_page` receives `results` after a JSON round trip, so the page shows only what results.json holds. `frames`
    are further CSV files, by file name. Return the path of report.html.
    """
    from rnn_adv.report.rendering import render_page

    text = json.dumps(results, indent=1, allow_nan=False)
    contents = {"results.json": text.encode()}
    for name, frame in (frames or {}).items():
        write_rows(frame, buffer := io.BytesIO())
        contents[name] = buffer.getvalue()
    write_report_directory(output_directory, results["kind"], contents | render_page(build_page(json.loads(text))))
    return Path(output_directory) / "report.html"
