"""Render a page as HTML, and its plots and tables as separate files. Control characters are escaped in all of them."""

import base64
import csv
import io
import re
import warnings
from collections.abc import Sequence

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from rnn_adv.csv_output import escape_formula
from rnn_adv.report.page import Page, Plot, Table
from rnn_adv.report.plots import COLORS
from rnn_adv.text import escape_control_characters

_STYLE = {
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a dollar sign in a label is literal
    "svg.hashsalt": "rnn-adv",
}
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # after `\\`, these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": "$<$",
    ">": "$>$",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
_MAX_TABLE_CHARACTERS = 130  # what fits the page's width, with padding
_MAX_WRAPPED_CHARACTERS = 20  # the width reserved for a column whose text can wrap


def _render_images(plot: Plot) -> dict[str, bytes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # labels in scripts that the font lacks
        figure = Figure(plot.size, layout="constrained")
        plot.draw(figure)
        for text in figure.findobj(Text):
            text.set_text("\n".join(map(escape_control_characters, text.get_text().split("\n"))))
        buffers = {"png": io.BytesIO(), "svg": io.BytesIO()}
        figure.savefig(buffers["png"], format="png", dpi=130)
        figure.set_layout_engine("none")  # the layout is computed once
        figure.savefig(buffers["svg"], format="svg", metadata={"Date": None})
    return {f"plots/{plot.name}.{extension}": buffer.getvalue() for extension, buffer in buffers.items()}


def _render_csv(table: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [escape_formula(escape_control_characters(cell)) for cell in row] for row in (table.header, *table.rows)
    )
    return text.getvalue().encode()


def _render_latex(table: Table) -> bytes:
    def format_row(cells: Sequence[str]) -> str:
        escapes = str.maketrans(_LATEX_ESCAPES)
        return " & ".join(escape_control_characters(cell).translate(escapes) for cell in cells) + r" \\"

    alignments = "".join("l" if table.is_text_column(index) else "r" for index in range(len(table.header)))
    body = [format_row(table.header), r"\hline", *map(format_row, table.rows)]
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines).encode()


def _split_columns(table: Table) -> list[list[int]]:
    """Return groups of column indices that each fit the page. Every group repeats the leading text columns."""

    def estimate_width(index: int) -> int:
        cell_width = max((len(row[index]) for row in table.rows), default=0)
        cell_width = min(cell_width, _MAX_WRAPPED_CHARACTERS) if table.is_text_column(index) else cell_width
        return 3 + max(cell_width, *map(len, re.split(r"\s", table.header[index])))

    widths = list(map(estimate_width, range(len(table.header))))
    leading = list(range(min(max(table.text_column_count, 1), len(widths))))
    groups = [leading.copy()]
    for index in range(len(leading), len(widths)):
        if groups[-1] != leading and sum(widths[other] for other in (*groups[-1], index)) > _MAX_TABLE_CHARACTERS:
            groups.append(leading.copy())
        groups[-1].append(index)
    return groups


def render_page(page: Page) -> dict[str, bytes]:
    """Return the content of each file of the report, by relative path."""
    contents: dict[str, bytes] = {}
    for part in (part for section in page.sections for part in section.parts):
        if isinstance(part, Plot):
            contents |= _render_images(part)
        elif isinstance(part, Table):
            contents[f"tables/{part.name}.csv"] = _render_csv(part)
            contents[f"tables/{part.name}.tex"] = _render_latex(part)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rnn_adv.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    html = environment.get_template("report.html.jinja").render(
        page=page,
        split_columns=_split_columns,
        encode_image=lambda plot: base64.b64encode(contents[f"plots/{plot.name}.svg"]).decode(),
    )
    return contents | {"report.html": html.encode()}
