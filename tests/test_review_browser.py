"""The page in two browsers, served and as a file: from the click to the exported table."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pytest

from tests.browsers import Keys, browser
from tests.fake_runs import (
    AWKWARD_CLASSES,
    MARKUP,
    UPLOADERS,
    add_copies,
    exported_changes,
    make_dataset,
    make_run,
)
from tests.processes import wait_for
from tests.tiny import TINY
from winnow import audit, export, report
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.commands.review import serving
from winnow.trainer.runs.decisions import decisions_path
from winnow.trainer.runs.label_table import LabelTable

HEBREW = "חתול"
both_ways = pytest.mark.parametrize("way", ["served", "file"])


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request, tmp_path_factory):
    with browser(request.param, tmp_path_factory.mktemp("downloads")) as page:
        yield page


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data"), [*AWKWARD_CLASSES, HEBREW], images=240, held_out=1)


@dataclass
class Opened:
    page: Any
    run: Any
    address: str
    suspects: list[dict]  # in the page's order

    def download(self):
        for old in self.page.downloads.iterdir():
            old.unlink()
        self.page.click("#download")
        file = self.page.downloads / "decisions-run.json"
        wait_for(lambda: file.exists() and file.read_text().endswith("}"), "the download")
        return file

    def changes(self):
        return exported_changes(self.run, decisions=self.download() if "file:" in self.address else None)


@pytest.fixture
def review(page, dataset, tmp_path, way):
    """Fails the test if the page raises, or breaks its security policy."""
    # Another seed gives another run, and so none of the decisions that the browser has stored.
    run = make_run(tmp_path / "run", dataset, noise=0.5, epochs=0, seed=abs(hash(tmp_path)))
    run.features.unlink()
    train, test = dataset.samples("train").id.tolist(), dataset.samples("test").id.tolist()
    add_copies(run, dataset, [("copies", train[:6]), ("shared_with_test", [*train[6:8], *test])])
    rows = read_parquet(run.labels).sort_by("clean_probability").to_pylist()
    with ExitStack() as stack:
        address = stack.enter_context(serving(run.path)) if way == "served" else f"file://{report(run.path)}"
        page.open(address)
        page.run(
            "for (const name of ['error', 'unhandledrejection', 'securitypolicyviolation'])"
            "addEventListener(name, (event) => sessionStorage.incident = event.message ?? name)"
        )
        yield Opened(page, run, address, [row for row in rows if row["verdict"] != "clean"])
        assert page.run("return sessionStorage.incident") is None


def card(place):
    return f".card:nth-child({place + 1})"


def accepted(row):
    return row["suggested_label"] if row["verdict"] == "mislabeled" else None


@both_ways
def test_each_choice_reaches_the_export_and_nothing_else_does(page, review):
    first, second, third, fourth, fifth = review.suspects[:5]
    other = MARKUP if third["given_label"] == "007" else "007"
    assert page.texts(".card .key") == [row["key"] for row in review.suspects[:96]]
    assert not page.texts("[onerror]")
    page.choose("decision", "")
    page.press("akc", other[-8:], Keys.ENTER)
    page.press("d")
    page.click(f"{card(4)} [value=keep]", times=2)
    assert page.texts(".card .outcome")[1:6] == ["Kept", f"Now {other}", "Dropped", "Kept", ""]
    page.reload()
    assert page.texts(".card .outcome")[1:6] == ["Kept", f"Now {other}", "Dropped", "Kept", ""]
    assert review.changes() == {first["key"]: accepted(first), third["key"]: other, fourth["key"]: None}
    untouched = exported_changes(review.run, apply="all").keys()
    assert len(untouched) == 118 and not untouched & {second["key"], fifth["key"]}

    page.press("uu")  # the double click was one step, and the history has outlived the reload
    assert review.changes() == {first["key"]: accepted(first), third["key"]: other}


@both_ways
def test_keys_undo_repeat_and_other_layouts(page, review):
    def outcomes():
        return page.texts(".card .outcome")[:3]

    def key_down(**fields):
        page.run(
            "document.activeElement.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))",
            fields | {"bubbles": True},
        )
        page.settle()

    page.choose("verdict", "mislabeled")
    page.press("drr", "u")
    assert outcomes() == ["Dropped", "Kept", ""]
    page.press("uuy")
    assert outcomes() == ["Dropped", "", ""]
    page.press(Keys.RIGHT)
    key_down(key="к", code="KeyR")
    key_down(key="к", code="KeyR", repeat=True)
    assert outcomes() == ["Dropped", "Kept", ""]
    key_down(key="d", code="KeyH")  # as on a Dvorak keyboard
    page.press(Keys.LEFT, Keys.LEFT, Keys.BACKSPACE)
    assert outcomes() == ["Dropped", "", "Dropped"]

    page.press(*[Keys.DOWN] * 4, *[Keys.UP] * 2)
    top = "document.activeElement.getBoundingClientRect().top"
    assert page.run(f"return {top} - document.getElementById('toolbar').getBoundingClientRect().bottom") >= 0
    page.find("footer")
    page.press("d")
    assert page.text("#progress") == "0 changed, 0 kept, 2 dropped"  # the image was out of sight


@both_ways
def test_filters_and_a_selection_beyond_the_first_page(page, review):
    page.click("#select-all")
    page.click("#bulk [value=drop]")
    assert review.changes() == {row["key"]: None for row in review.suspects}
    page.click("#undo")
    page.press("d")  # decides on one image, which leaves the filtered list
    page.click("#more")
    assert page.texts(".card .key") == [row["key"] for row in review.suspects]
    page.click("#undo")

    given, suggested, count = page.texts("#confusions tbody tr:first-child td")
    page.click("#confusions tbody td:nth-child(2)")
    page.reload()
    assert page.texts(".card .given") == [given] * int(count)
    assert set(page.texts(".card .suggested")) == {suggested}

    page.click("#reset")
    page.click("[name='column.uploader']")
    page.press("bo", Keys.ENTER)
    page.wait_until("document.getElementById('count').textContent !== '120 images'")
    theirs = [
        row for row in review.suspects if UPLOADERS[int(row["key"][:-4].split()[-1]) % 3] == "<b>bo</b>"
    ]
    assert page.texts(".card .key") == [row["key"] for row in theirs]
    page.press("x", Keys.RIGHT, Keys.RIGHT, "x", "a")
    assert review.changes() == {row["key"]: accepted(row) for row in (theirs[0], theirs[2])}


@both_ways
def test_the_large_view_and_the_copies(page, review, dataset):
    page.choose("verdict", "mislabeled")
    page.click(f"{card(0)} img")
    page.wait_until("document.querySelector('.suggested-examples img')?.naturalWidth")
    assert len(page.texts(".given-examples img")) == 4 and page.find(".stage img").size["width"] > 600
    page.click("#viewer [value=keep]", times=2)
    assert (
        page.text("#viewer .place") == "2 of 90" and page.text("#progress") == "0 changed, 1 kept, 0 dropped"
    )
    page.press("u", Keys.ESCAPE)

    page.click("nav [data-filters]")
    keys = dataset.keys.take(dataset.samples("train").id[:8]).to_pylist()
    assert page.texts(".group h3") == ["Shared with the test set (3)", "Plain copies (6)"]
    assert set(keys) < set(page.texts(".card .key"))
    page.click("#drop-all-copies")
    dropped = review.changes()
    assert len(dropped) == 7 and set(keys[6:]) < dropped.keys() < set(keys)
    assert len(export(review.run)) == 2  # the test image stays


@both_ways
def test_two_tabs_agree_and_a_decisions_file_loads(page, review, tmp_path):
    first, second = (row["key"] for row in review.suspects[:2])
    file = tmp_path / "old.json"
    content = {"format_version": 1, "run": "other", "decisions": [{"key": second, "decision": "reject"}]}
    for run, message in [("other", "another run"), (LabelTable(review.run).fingerprint, "on 1 image")]:
        file.write_text(json.dumps(content | {"run": run}))
        page.driver.find_element("id", "file").send_keys(str(file))
        page.wait_until(f"document.querySelector('.message').textContent.includes('{message}')")

    tab = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    page.open(review.address)
    page.click(f"{card(0)} [value=drop]")
    page.driver.close()
    page.driver.switch_to.window(tab)
    page.wait_until("document.querySelector('.card .outcome').textContent")
    assert page.texts(".card .outcome")[:3] == ["Dropped", "Kept", ""]
    assert review.changes() == {first: None}


@pytest.mark.parametrize("way", ["served"])
def test_the_guided_check_and_a_decision_that_cannot_be_saved(page, review):
    (lock := review.run.path / ".decisions.lock").mkdir()
    page.click(f"{card(0)} [value=drop]")
    assert "Could not write" in page.text(".message.error") and page.text(".card .outcome") == ""
    assert not decisions_path(review.run).exists()
    lock.rmdir()

    page.click("#check")
    page.press("k")
    assert (
        page.text("#viewer .place") == "2 of 100" and page.text("#check") == "Guided check: 99 more answers"
    )
    page.press(Keys.ESCAPE)
    page.click("#select-all")
    page.click("#bulk [value=accept]")
    assert "95% interval" in page.text("#remaining")
    assert f"By your 100 answers to the guided check, {page.text('#noise')} of" in page.text("#remaining")


def test_a_refit_from_the_page(page, shapes, tmp_path):
    flagged = 100 - audit(shapes, tmp_path / "run", settings=TINY).verdicts["clean"]
    with serving(tmp_path / "run") as address:
        page.open(address)
        settled = page.texts(".card .key")[:2]
        for place in range(2):
            page.click(f"{card(place)} [value=accept]")
        page.find("#refit").click()
        wait_for(lambda: "still" in page.driver.page_source.partition("</h1>")[0][-50:], "the refit")
        page.wait_until("document.querySelector('.card')")
        assert page.text("h1") == f"{flagged - 2} of 100 labels still look wrong"
        assert len(set(page.texts(".card .key")) - set(settled)) == flagged - 2


@pytest.mark.parametrize("way", ["file"])
def test_reviewing_works_where_storage_is_full(page, review):
    page.run("Storage.prototype.setItem = () => { throw new Error(); }")
    page.click(f"{card(0)} [value=drop]")
    assert page.find("#unsaved").is_displayed()
    assert review.changes() == {review.suspects[0]["key"]: None}
    page.press("u")


def test_the_map_and_both_pages_on_a_phone(page, dataset, tmp_path):
    run = make_run(tmp_path / ("long name " * 20), dataset)
    with serving(run.path) as address:
        page.open(address)
        page.click("#draw-map")
        page.wait_until("document.querySelector('#map select')")
        page.find("#map option:last-child").click()
        assert len(page.texts("#map circle:not(.faded)")) == 40
    comparison = report([run.path, make_run(tmp_path / "other", dataset).path], tmp_path / "comparison.html")
    page.open(f"file://{comparison}")
    assert page.run(
        "return [...document.querySelectorAll('.scroll')].every((e) => e.scrollWidth <= e.clientWidth)"
    )

    run.features.unlink()
    for path in (report(run.path), comparison):
        # Browsers keep their windows wider than a phone.
        (tmp_path / "phone.html").write_text(
            f'<iframe width="340" src="{path.relative_to(tmp_path)}"></iframe>'
        )
        page.open(f"file://{tmp_path}/phone.html")
        page.driver.switch_to.frame(0)
        assert page.text("h1") and page.run("return document.documentElement.scrollWidth") <= 340
