"""The triage page in a real browser."""

import re
import shutil
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from rnn_adv.alerts.incidents import INCIDENT_SCHEMA
from rnn_adv.monitoring.page import PageSummary, render_incident_page

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect

START = datetime(2026, 3, 2, 8, tzinfo=UTC)
HOUR = timedelta(hours=1)
BEACON = {
    "id": "beacon",
    "behavior": "beacon",
    "priority": 97.5,
    "src_ip": "10.0.0.1",
    "dest_ip": "192.0.2.7",
    "dest_port": 443,
    "protocol": 6,
    "domain": "cdn.example",
    "first_seen": START,
    "last_seen": START + 12 * HOUR,
    "count": 90,
    "summary": "A connection every minute.",
    "evidence": [
        {"field": "bytes_sent", "value": 5e7, "unit": "B", "baseline": 2500.0},
        {"field": "period", "value": 90.0, "unit": "s", "baseline": None},
    ],
    "timeline": [
        {"start": START, "end": START + HOUR, "count": 60},
        {"start": START + 11 * HOUR, "end": START + 12 * HOUR, "count": 30},
    ],
    "intervals": [{"start": 0.0, "end": 1.0, "count": 2}, {"start": 50.0, "end": float("inf"), "count": 87}],
}
NO_PEER = {"dest_ip": None, "domain": None, "intervals": None}
INCIDENTS = [
    BEACON | NO_PEER | {"id": "sweep", "behavior": "host_sweep", "priority": 60.0, "src_ip": "10.0.0.12"},
    BEACON,
    BEACON | {"id": "upload", "behavior": "exfiltration", "priority": 80.0, "src_ip": "2001:db8::1", "domain": None},
    {"id": "scan", "behavior": "port_scan", "priority": 5.0, "dest_ip": "10.0.0.1", "count": 4000},
]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a page. The test fails if its script raises, logs an error or requests another resource."""
    context, path, errors = (
        browser.new_context(permissions=["clipboard-read", "clipboard-write"]),
        tmp_path / "p.html",
        [],
    )
    context.set_offline(True)

    def open_incidents(incidents, summary=None):
        path.write_bytes(render_incident_page(pl.DataFrame(incidents, INCIDENT_SCHEMA), summary or PageSummary()))
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", errors.append)
        page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_incidents
    context.close()
    assert errors == []


def assert_behaviors(page, expected):
    expect(page.locator(".row .behavior")).to_have_text(expected)


def test_incidents_are_ranked_and_the_first_shows_its_evidence(open_page):
    page = open_page(INCIDENTS, PageSummary(["10.0.0.0/8"], {"connections": 12345}, ["conn.log: line 3: bad ts"], 7))
    assert_behaviors(page, ["Beacon", "Exfiltration", "Host sweep", "Port scan"])
    expect(page.locator(".facts")).to_contain_text("2026-03-02 08:00 to 2026-03-02 20:00 UTC 12,345 connections")
    expect(page.locator("#problems")).to_contain_text(re.compile("7 unreadable.*line 3: bad ts.*6 more", re.DOTALL))
    expect(page.locator("td")).to_have_text(["Bytes sent", "50 MB", "2.5 kB", "20,000×", "Period", "1.5 min", "–", ""])  # noqa: RUF001
    first, last = (bar.bounding_box() for bar in page.get_by_role("img", name="Timeline").locator(".bar").all())
    assert first["height"] == pytest.approx(2 * last["height"], abs=1)
    assert last["x"] - first["x"] == pytest.approx(11 * (first["width"] + 1), abs=2)
    expect(page.get_by_role("img", name="Time between connections").locator(".bar")).to_have_count(2)
    page.locator(".row").nth(2).click()
    expect(page.get_by_role("img")).to_have_count(1)
    page.locator(".row").nth(3).click()
    expect(page.locator("#rule")).to_have_text("port_scan src multiple dst 10.0.0.1")


def test_filters_combine(open_page):
    page = open_page(INCIDENTS)
    for query, expected in {
        "10.0.0.1": ["Beacon", "Port scan"],
        "10.0.0.8/29": ["Host sweep"],
        "2001:DB8:0::/48": ["Exfiltration"],
        "CDN": ["Beacon"],
        "10.9.": [],
        "10.0.": ["Beacon", "Host sweep", "Port scan"],
    }.items():
        page.get_by_role("searchbox").fill(query)
        assert_behaviors(page, expected)
    for behavior in ("host_sweep", "exfiltration"):
        page.locator(f"button[value={behavior}]").click()
    assert_behaviors(page, ["Host sweep"])
    expect(page.get_by_role("status")).to_have_text("1 of 4 incidents")
    page.get_by_role("button", name="Clear filters").click()
    page.locator(".row").first.click()
    page.locator("#detail").get_by_role("button", name="192.0.2.7").click()
    assert_behaviors(page, ["Beacon", "Exfiltration"])


def test_keyboard_selects_filters_and_copies(open_page):
    page = open_page(INCIDENTS)
    for key in ("ArrowDown", "j", "j", "j", "k"):
        page.keyboard.press(key)
    expect(page.locator("h2")).to_have_text("Host sweep")
    expect(page.locator(".row").nth(2)).to_be_focused()
    page.keyboard.type("/cdn\nc")
    expect(page.locator("#copy-rule")).to_have_text("Copied")
    expected_rule = "beacon src 10.0.0.1 dst 192.0.2.7 domain cdn.example port 443 tcp"
    assert page.evaluate("navigator.clipboard.readText()") == expected_rule
    page.keyboard.press("Escape")
    expect(page.locator(".row")).to_have_count(4)


def test_text_from_logs_stays_text(open_page):
    markup = "</script><!--<script><img src=x onerror=console.log(1)>{{ 1 + 1 }}&amp;"
    evidence = [{"field": markup, "value": float("nan"), "unit": markup, "baseline": 1.0}]
    incident = BEACON | NO_PEER | {"id": markup, "domain": markup + "\u202e", "summary": markup, "evidence": evidence}
    page = open_page([incident], PageSummary([markup], {markup: 1}, [markup + "\udcff"]))
    expect(page.locator(".endpoints")).to_contain_text(markup + "\\u202e")
    for selector in (".summary", ".facts", "#problems", "table"):
        expect(page.locator(selector)).to_contain_text(markup)
    expect(page.locator("img, #rule")).to_have_count(0)


def test_thousands_of_incidents_are_all_reachable(open_page):
    sources = [f"10.1.{index // 250}.{index % 250}" for index in range(5000)]
    page = open_page(
        [
            BEACON | {"id": source, "src_ip": source, "priority": 100 - index / 50}
            for index, source in enumerate(sources)
        ]
    )
    expect(page.locator(".row")).to_have_count(200)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".row")).to_have_count(400)
    page.get_by_role("searchbox").fill(sources[-1])
    expect(page.locator("#rule")).to_contain_text(f"src {sources[-1]} ")


def test_narrow_dark_screen_shows_the_detail_under_its_row(open_page):
    page = open_page([*INCIDENTS, BEACON | {"id": "long", "domain": "a" * 63 + "." + "b" * 63, "priority": 90.0}])
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.locator(".row").nth(1).click()
    expect(page.locator("#incidents > li").nth(1).locator("#rule")).to_be_visible()
    assert (
        page.evaluate("['html', '#results', '#detail'].map((s) => document.querySelector(s).scrollWidth <= 340)")
        == [True] * 3
    )
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 60


def test_page_without_incidents_says_so(open_page):
    page = open_page([])
    expect(page.get_by_role("status")).to_have_text("0 incidents")
    expect(page.locator("#detail")).to_be_hidden()
