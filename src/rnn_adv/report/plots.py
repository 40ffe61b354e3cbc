"""Plot types for reports. Each takes Matplotlib `axes`, and passes `settings` to `axes.set`.

A value is a fraction, or its mean and standard deviation over seeds, and is drawn in per cent.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnn_adv.report.page import get_mean, get_std
from rnn_adv.text import escape_control_characters

COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#666666")  # Okabe and Ito's palette
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
_LINE_HEIGHT = 0.2  # inches, of a line of text with its spacing
_CHARACTER_WIDTH = 0.075  # inches


def _compute_percentages(values: Sequence[Any]) -> tuple[list[float], list[float] | None]:
    deviations = [100 * get_std(value) for value in values]
    return [100 * get_mean(value) for value in values], deviations if any(deviations) else None


def _format_labels(names: Sequence[Any], width: int = 32) -> list[str]:
    """Escape `names`, and wrap them at `width` characters. Past three lines, the middle of a name is omitted."""
    labels = []
    for name in names:
        lines = textwrap.wrap(escape_control_characters(str(name)), width)
        labels.append("\n".join(lines if len(lines) <= 3 else [*lines[:2], "…" + lines[-1]]))
    return labels


def _count_lines(labels: Sequence[str]) -> int:
    return 1 + max((label.count("\n") for label in labels), default=0)


def _ensure_figure_size(axes: Any, width: float = 0, height: float = 0) -> None:
    """Grow the figure to at least `width` by `height` inches."""
    axes.figure.set_size_inches(np.maximum(axes.figure.get_size_inches(), (width, height)))


def _add_legend(axes: Any, handles: Sequence[Any], names: Sequence[str], *, shared: bool = False) -> None:
    """Put a legend below `axes`, or if `shared` above the figure, and grow the figure to fit it."""
    from matplotlib.transforms import offset_copy

    figure, labels = axes.figure, _format_labels(names)
    available_width = figure.get_figwidth() / (1 if shared else axes.get_gridspec().ncols) - 0.6
    label_width = 0.55 + _CHARACTER_WIDTH * max(len(line) for label in labels for line in label.split("\n"))
    column_count = max(1, min(len(labels), int(available_width / label_width)))
    line_count = -(-len(labels) // column_count) * _count_lines(labels)
    _ensure_figure_size(axes, height=3 + _LINE_HEIGHT * line_count)
    if shared:
        figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
    else:
        below_label = offset_copy(axes.transAxes, figure, y=-32, units="points")
        axes.legend(
            handles, labels, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below_label, ncols=column_count
        )


def _get_line_style(index: int) -> str:
    """Return a style that distinguishes the series `index` from those with the same color."""
    return _LINE_STYLES[index // len(COLORS) % len(_LINE_STYLES)]


def plot_lines(
    axes: Any, ticks: Sequence[Any], series: Mapping[str, Sequence[Any]], legend: bool = True, **settings: Any
) -> None:
    """Plot each of `series`, which has one value for each of the evenly spaced `ticks`."""
    handles = []
    for index, values in enumerate(series.values()):
        style = {"marker": _MARKERS[index % len(_MARKERS)], "linestyle": _get_line_style(index)}
        handles.append(
            axes.errorbar(range(len(ticks)), *_compute_percentages(values), markersize=4, capsize=2, **style)
        )
    axes.set_xticks(range(len(ticks)), _format_labels(ticks))
    axes.set(**{"ylim": (-2, 102), **settings})
    if legend and series:
        _add_legend(axes, handles, list(series))


def plot_curves(axes: Any, series: Mapping[str, Sequence[float]], whole_run: bool = False, **settings: Any) -> None:
    """Plot each of `series` by epoch or, with `whole_run`, by per cent of its epochs."""
    handles = []
    for index, values in enumerate(series.values()):
        epochs = np.arange(1, len(values) + 1) * (100 / len(values) if whole_run else 1)
        handles += axes.plot(epochs, 100 * np.array(values), linestyle=_get_line_style(index))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(**settings)
    _add_legend(axes, handles, list(series))


def plot_bars(
    axes: Any, groups: Sequence[str], series: Mapping[str, Sequence[Any]], legend: bool = True, **settings: Any
) -> None:
    """Plot each of `series` as one bar in each of `groups`. The legend belongs to the whole figure."""
    width, handles = 0.8 / len(series), []
    for index, values in enumerate(series.values()):
        means, deviations = _compute_percentages(values)
        positions = np.arange(len(groups)) + (index + 0.5) * width - 0.4
        handles.append(axes.bar(positions, means, width, yerr=deviations, error_kw={"linewidth": 0.8}))
    axes.set_xticks(range(len(groups)), _format_labels(groups, 9), rotation=90 if len(groups) > 6 else 0)
    axes.set(ylim=(0, 102), **settings)
    if legend:
        _add_legend(axes, handles, list(series), shared=True)


def plot_ranking(axes: Any, ranking: Sequence[Sequence[Any]], **settings: Any) -> None:
    """Plot the (name, fraction) pairs of `ranking` as horizontal bars, from the top."""
    labels = _format_labels([name for name, _ in ranking], 40)
    _ensure_figure_size(axes, height=0.8 + _LINE_HEIGHT * len(labels) * _count_lines(labels))
    axes.barh(range(len(ranking)), [100 * fraction for _, fraction in ranking])
    axes.set_yticks(range(len(ranking)), labels)
    axes.set(ylim=(max(len(ranking), 1) - 0.5, -0.5), **settings)


def plot_heatmap(
    axes: Any,
    rows: Sequence[Any],
    columns: Sequence[Any],
    fractions: Any,
    texts: Any = None,
    limits: Any = (0, 100),
    **settings: Any,
) -> None:
    """Plot `fractions`, of shape (len(rows), len(columns)), shaded between the percentages `limits`.

    `texts`, of the same shape, replaces the percentages that are printed in the cells.
    """
    values = 100 * np.array([[get_mean(value) for value in row] for row in fractions])
    grid = axes.get_gridspec()
    _ensure_figure_size(axes, grid.ncols * (1 + 0.3 * len(columns)), grid.nrows * (1 + _LINE_HEIGHT * len(rows)))
    image = axes.imshow(values, cmap="Blues", vmin=limits[0], vmax=limits[1], aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = texts[row][column] if texts else "n/a" if np.isnan(value) else f"{value:.{0 if limits[0] == 0 else 1}f}"
        color = "white" if image.norm(value) > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=color)
    rotation = {"rotation": 35, "ha": "right"} if max(len(str(name)) for name in columns) > 6 else {}
    axes.set_xticks(range(len(columns)), _format_labels(columns), **rotation)
    axes.set_yticks(range(len(rows)), _format_labels(rows))
    axes.grid(False)
    axes.set(**settings)
