"""The report as a person uses it, in headless Chromium."""

import json
import shutil

import pytest

from tests.fake_runs import AWKWARD_CLASSES, MARKUP, make_dataset, make_run
from tests.servers import library, unavailable
from winnow import report
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.commands.export import export

playwright = library("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        unavailable("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data"), images=120)


@pytest.fixture(scope="module")
def run(tmp_path_factory, dataset):
    run = make_run(tmp_path_factory.mktemp("run"), dataset)
    report([run.path])
    return run


@pytest.fixture
def page(browser, run):
    """Fails the test if the page raises, breaks its security policy, opens a dialog or asks for anything."""
    context = browser.new_context(offline=True)
    page = context.new_page()
    incidents = []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda incident: incidents.append(incident))
    page.on("request", lambda request: request.is_navigation_request() or incidents.append(request.url))
    page.goto(f"file://{run.report}")
    yield page
    context.close()
    assert not incidents


def test_names_stay_text_and_filters_narrow_the_cards(page, run):
    assert page.locator("script").count() == 1 and not page.locator("[onerror]").count()
    assert set(page.locator(".card .given").all_text_contents()) == set(AWKWARD_CLASSES)
    assert page.locator(".card:visible").count() == 24
    page.click("#more")
    assert page.locator(".card:visible").count() == 48

    flagged = [row for row in read_parquet(run.labels).to_pylist() if row["verdict"] != "clean"]
    in_class = [row for row in flagged if row["given_label"] == MARKUP]
    page.locator("#classes").get_by_role("link", name=MARKUP).first.click()
    assert set(page.locator(".card:visible .key").all_text_contents()) == {row["key"] for row in in_class}
    page.select_option("#verdict-filter", "mislabeled")
    assert page.locator(".card:visible").count() == sum(row["verdict"] == "mislabeled" for row in in_class)
    page.select_option("#decision-filter", "reject")
    assert page.inner_text("#showing") == "No image matches these filters."


def test_decisions_survive_a_reload_and_reach_the_export(page, run, tmp_path):
    keys = page.locator(".card .key").all_text_contents()
    page.locator(".card").first.get_by_role("button", name="Accept").click()
    for key in ["ArrowRight", *"r" * 30, "ArrowLeft", "u"]:  # past the end of the first page
        page.keyboard.press(key)
    page.reload()
    assert page.inner_text("#progress") == "1 accepted, 29 rejected"
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "decisions.json")
    assert json.loads((tmp_path / "decisions.json").read_text())["decisions"] == [
        {"key": key, "decision": "reject" if place else "accept"} for place, key in enumerate(keys[:30])
    ]

    (table,) = export(run, decisions=tmp_path / "decisions.json", labels=tmp_path / "fixed.parquet")
    exported = {row["key"]: row["label"] for row in read_parquet(table).to_pylist()}
    given = {row["key"]: row["given_label"] for row in read_parquet(run.labels).to_pylist()}
    assert {key for key in given if exported[key] != given[key]} == {keys[0], *keys[30:]}


def test_decisions_stay_with_their_run(page, dataset, tmp_path):
    page.locator(".card").first.get_by_role("button", name="Reject").click()
    other = make_run(tmp_path, dataset, seed=1)
    other.features.unlink()
    page.goto(f"file://{report([other.path])}")
    assert page.inner_text("#progress") == "0 accepted, 0 rejected"


def test_reviewing_works_where_storage_is_forbidden(page):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new Error(); }})")
    page.reload()
    page.locator(".card").first.get_by_role("button", name="Reject").click()
    assert page.inner_text("#progress") == "0 accepted, 1 rejected"
    assert page.is_visible("#unsaved")


def test_the_map_picks_out_a_class(page):
    page.select_option("#map select", label=MARKUP)
    assert page.locator("#map circle").count() == 120
    assert page.locator("#map circle:not(.faded)").count() == 24


def test_both_pages_fit_a_phone_and_follow_the_colour_scheme(page, run, dataset, tmp_path):
    comparison = report([run.path, make_run(tmp_path, dataset).path], tmp_path / "comparison.html")
    page.set_viewport_size({"width": 340, "height": 700})
    for path in (run.report, comparison):
        page.goto(f"file://{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
