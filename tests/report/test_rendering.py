"""Users' text stays text in every output, and large tables and plots stay readable."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

from rnn_adv import Detector, audit
from rnn_adv.report import plots
from rnn_adv.report.page import Page, Plot, Section, Table
from rnn_adv.report.rendering import render_page

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
NAMES = ["\x1b[2Jwipe", "\x9b1m\x07", "<img src=x>", "=1+1", r"\input{y}$|%", "_hidden"]


def test_control_characters_and_markup_stay_text_in_a_report():
    def draw(figure):
        lines, ranking, heatmap = figure.subplots(1, 3)
        plots.plot_lines(lines, NAMES[:1], dict.fromkeys(NAMES, (0.5,)), title=NAMES[0])
        plots.plot_ranking(ranking, [(name, 0.5) for name in NAMES], xlabel=NAMES[1])
        plots.plot_heatmap(heatmap, NAMES, NAMES, np.eye(len(NAMES)))

    parts = [NAMES[0], Table("names", NAMES[0], NAMES, [NAMES]), Plot("names", NAMES[0], draw, (12, 4))]
    contents = render_page(Page(NAMES[0], NAMES[2], [Section(NAMES[1], parts)], [(NAMES[0], NAMES[1])], NAMES))
    texts = {name: content.decode() for name, content in contents.items() if not name.endswith(".png")}
    assert [
        name for name, text in texts.items() if CONTROLS.search(text) or r"x1b[2Jwipe" not in text.replace("{[}", "[")
    ] == []
    assert ElementTree.fromstring(texts["plots/names.svg"]).tag.endswith("svg")
    assert "<img src=x>" not in texts["report.html"]
    assert r"\textbackslash{}input\{y\}\$\textbar{}\% & \_hidden \\" in texts["tables/names.tex"]
    assert ",'=1+1," in texts["tables/names.csv"]


def test_control_characters_reach_neither_the_terminal_nor_a_file(cli, tmp_path):
    rng = np.random.default_rng(0)
    is_attack = rng.random(300) < 0.5
    frame = pl.DataFrame(
        {
            "@kind\x1b[0m": rng.choice(NAMES, 300),
            "by\x1b[1mtes": np.rint(rng.lognormal(np.where(is_attack, 4, 9))),
            "label": np.where(is_attack, NAMES[0], "normal"),
        }
    )
    frame.write_csv(table := tmp_path / "flows.txt")
    model, held_out = tmp_path / "model", tmp_path / "held_out.csv"
    results = [
        cli("train", table, "-o", model, "--recipe", "standard", "--epochs", 2, "--hold-out", held_out),
        cli("evaluate", model, held_out),
        *(cli("detect", model, table, "--format", name) for name in ("table", "csv")),
    ]
    assert [(result.status, CONTROLS.findall(result.out + result.err)) for result in results] == [(0, [])] * 4
    detector = Detector.load(model)
    audit(detector, frame, attacks=["fgsm"], curve=False, time_limit=0).save(tmp_path / "audit")
    paths = [held_out, *(path for path in (tmp_path / "audit").rglob("*.*") if path.suffix != ".png")]
    assert [path.name for path in paths if CONTROLS.search(path.read_text())] == []
    # The escaped names and categories still match the model's.
    assert set(detector.detect(held_out)["score"]) <= set(detector.detect(table)["score"])
    assert detector.read(held_out).classes == ("normal", NAMES[0])


@pytest.mark.parametrize("series_count", [2, 7, 30])
def test_a_legend_covers_no_axes_and_fits_the_figure(series_count):
    figure = Figure((9, 3.4), layout="constrained")
    series = {f"Web Attack - a long class name {index}": [0.9, 0.1] for index in range(series_count)}
    for axes in figure.subplots(1, 2):
        plots.plot_lines(axes, [0, 1], series, xlabel="fields changed")
    figure.draw_without_rendering()
    left, right = (axes.get_legend().get_window_extent() for axes in figure.axes)
    assert not left.overlaps(right)
    for box, axes in zip((left, right), figure.axes, strict=True):
        assert box.y1 <= axes.xaxis.label.get_window_extent().y0
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert axes.get_window_extent().height > 1.5 * figure.dpi


def test_a_wide_table_is_whole_in_a_browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    header = ["Optimizer", *(f"Held-out accuracy {index}" for index in range(25))]
    tables = [
        Table("wide", "", header, [["Gradient descent", *["100.0 ± 10.0"] * 25]]),
        Table("long", "", header[:3], [["x" * 400, "1", "2"]]),
    ]
    html = render_page(Page("", "", [Section("", tables)]))["report.html"].decode()
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(viewport={"width": 1100, "height": 800})
        page.set_content(html)
        overflows = page.eval_on_selector_all("figure", "figures => figures.map(f => f.scrollWidth - f.clientWidth)")
        assert overflows == [0, 0]
        assert set(page.locator("th").all_inner_texts()) == set(header)
