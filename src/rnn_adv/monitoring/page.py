"""The triage page: ranked incidents as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
import polars as pl

from rnn_adv.alerts.allow_rules import format_allow_rule
from rnn_adv.text import escape_control_characters

MAX_PROBLEMS_SHOWN = 100
_RULE_COLUMNS = ("behavior", "src_ip", "dest_ip", "dest_port", "protocol", "domain")


@dataclass(frozen=True)
class PageSummary:
    """Facts about the run that produced the incidents.

    Attributes:
        counts: Shown in order, each as the count followed by its key, such as `{"connections": 1200}`.
        problems: Error messages of unreadable records and files.
        problem_count: The number of such errors, where `problems` holds only the first ones.
    """

    home_networks: Sequence[str] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    problems: Sequence[str] = ()
    problem_count: int = 0


def _escape_column(texts: pl.Series) -> pl.Series:
    """Make control characters visible, so that a name cannot reverse or hide the text around it."""
    return pl.Series(texts.name, [text and escape_control_characters(text) for text in texts], pl.String)


def _serialize_incidents(incidents: pl.DataFrame) -> str:
    """Return the JSON array that page.js reads. Times are Unix milliseconds; a bin is [start, end, count]."""
    incidents = incidents.sort("priority", "id", descending=[True, False], nulls_last=True)
    rules = map(format_allow_rule, incidents.select(_RULE_COLUMNS).iter_rows(named=True))
    start, end, count = map(pl.element().struct.field, ("start", "end", "count"))
    rows = incidents.with_columns(
        *(_escape_column(incidents[name]) for name in ("src_ip", "dest_ip", "domain", "summary")),
        pl.Series("rule", rules, pl.String),
        pl.col("first_seen", "last_seen").dt.epoch("ms"),
        pl.col("timeline").list.eval(pl.concat_arr(start.dt.epoch("ms"), end.dt.epoch("ms"), count)),
        pl.col("intervals").list.eval(pl.concat_arr(start, end, count.cast(pl.Float64))),
    )
    return rows.write_json().replace("<", "\\u003c")  # no text can close the script element


def _compute_csp_hash(content: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}"


def render_incident_page(incidents: pl.DataFrame, summary: PageSummary) -> bytes:
    """Return the page for `incidents`, a frame of `INCIDENT_SCHEMA` in any order, as UTF-8."""
    template, style, script = (
        files("rnn_adv.monitoring").joinpath(name).read_text("utf-8")
        for name in ("page.html.jinja", "page.css", "page.js")
    )
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        summary=summary,
        problems=[escape_control_characters(message) for message in summary.problems[:MAX_PROBLEMS_SHOWN]],
        problem_count=max(summary.problem_count, len(summary.problems)),
        incidents_json=_serialize_incidents(incidents),
        style=style,
        script=script,
        style_hash=_compute_csp_hash(style),
        script_hash=_compute_csp_hash(script),
    )
    return page.encode()
