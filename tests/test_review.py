"""The review server: whom it admits, what it stores, and what it learns from decisions."""

import io
import json
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.fake_runs import FORMULA, add_copies, exported_changes, make_dataset, make_run
from tests.servers import fetch
from tests.test_released_formats import ARCHIVE
from tests.tiny import TINY
from winnow import WinnowError, audit, export, pack, report
from winnow.data_pipelines.sources.table import read_labels
from winnow.data_pipelines.tables import read_parquet
from winnow.trainer.commands.review import serving
from winnow.trainer.report.gallery import Filters
from winnow.trainer.report.guided_check import GuidedCheck
from winnow.trainer.report.review import Review
from winnow.trainer.report.server import create_app
from winnow.trainer.runs.decisions import Change, decisions_path
from winnow.trainer.runs.folder import VERDICTS, RunFolder
from winnow.trainer.runs.review_table import refit_path
from winnow.trainer.training.refit import refit


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data"), held_out=2)


@pytest.fixture
def run(tmp_path, dataset):
    return make_run(tmp_path / "run", dataset, epochs=0)


def client_of(run):
    return create_app(Review(run, refit=None), "secret").test_client()


def cards(review, **filters):
    return review.find(Filters(**filters), None, 1000)["cards"]


def test_the_command_listens_on_loopback_without_torch_and_stops_on_ctrl_c(run):
    command = [sys.executable, "-m", "winnow", "review", str(run.path)]
    # A shell's background job inherits an ignored SIGINT, which a terminal's command does not.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline())[0]
            assert "16</em> of 40 labels look wrong" in fetch(address)
            server = psutil.Process(process.pid)
            listening = [each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"]
            assert listening == ["127.0.0.1"]
            assert not any("libtorch" in each.path for each in server.memory_maps())
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 0
        finally:
            process.kill()


def test_a_port_in_use_is_named(run):
    with serving(run.path) as address, pytest.raises(WinnowError, match="Choose another --port"):
        serving(run.path, int(re.search(r":(\d+)/", address)[1])).__enter__()


def test_every_route_needs_the_token_and_refuses_other_hosts_and_origins(run):
    client = client_of(run)
    for rule in client.application.url_map.iter_rules():
        path = rule.build({"size": "image", "row": 0, "action": "undo"}, append_unknown=False)[1]
        for query, headers in [
            ("", {}),
            ("?token=sécret", {}),
            ("?token=secret", {"Host": "winnow.example"}),
            ("?token=secret", {"Origin": "http://localhost:1"}),
            ("?token=secret", {"Origin": "null"}),
        ]:
            answer = client.open(
                path + query, method="POST" if "POST" in rule.methods else "GET", headers=headers
            )
            assert answer.status_code in (400, 403) and not answer.is_json, (path, query, headers)
    assert client.get("/?token=secret", headers={"Origin": "http://localhost"}).status_code == 200


def test_every_image_is_served_and_no_other_file(run, dataset):
    client = client_of(run)
    found = client.post("/api/find?token=secret", json={"filters": {}, "limit": 100}).json["cards"]
    assert sorted(card["key"] for card in found) == sorted(dataset.keys.to_pylist())
    for card in found[::7]:
        shown = Image.open(io.BytesIO(client.get(f"/image/{card['row']}?token=secret").data)).convert("L")
        original = Image.open(f"{dataset.manifest.root}/{card['key']}").convert("L")
        assert np.abs(np.asarray(shown, dtype=float) - original).mean() < 5
    for path in ("/image/44", "/image/-1", "/image/../run.json", "/run.json", "/static/review.js"):
        assert client.get(f"{path}?token=secret").status_code == 404


def test_a_shrunk_image_is_shown_from_its_file_while_that_is_the_same_picture(tmp_path):
    files = [tmp_path / "photos" / name / "0.png" for name in "ab"]
    for file in files:
        file.parent.mkdir(parents=True)
        Image.linear_gradient("L").save(file)
    client = client_of(
        make_run(tmp_path / "run", pack(tmp_path / "photos", tmp_path / "packed", short_side=64), noise=0)
    )
    Image.radial_gradient("L").save(files[0])
    sizes = {Image.open(io.BytesIO(client.get(f"/image/{row}?token=secret").data)).size for row in (0, 1)}
    assert sizes == {(64, 64), (256, 256)}


def test_bad_requests_get_a_sentence_and_store_nothing(run, dataset):
    client, key = client_of(run), dataset.keys[0].as_py()
    for path, content, message in [
        ("decide", {"labels": {key: "zebra"}}, "not a class"),
        ("decide", {"labels": {key: None, "nope": None}}, "the run lacks"),
        ("decide", {"labels": []}, "not valid"),
        ("find", {"filters": {"given": "zebra"}, "limit": 1}, "nothing named"),
        ("state", {"rows": [44]}, "Reload"),
    ]:
        answer = client.post(f"/api/{path}?token=secret", json=content)
        assert answer.status_code == 400 and message in answer.json["error"]
    assert not decisions_path(run).exists()


def test_two_servers_on_one_run_lose_nothing_and_share_the_history(run):
    reviews = [Review(run, refit=None) for _ in range(2)]
    keys = [card["key"] for card in cards(reviews[0], split="train")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda place: reviews[place % 2].decide(Change(labels={keys[place]: None})), range(40)))
    assert exported_changes(run) == dict.fromkeys(keys)
    reviews[0].decide(Change(labels={keys[0]: FORMULA}, withdrawn=keys[1:]))
    assert reviews[1].state([])["status"]["dropped"] == 0
    assert Review(run, refit=None).step("undo")["count"] == 40
    assert exported_changes(run) == dict.fromkeys(keys)
    assert {json.loads(line)["format_version"] for line in decisions_path(run).read_text().splitlines()} == {
        2
    }


def test_decisions_grow_where_files_cannot_be_appended_to(run, monkeypatch):
    monkeypatch.setattr("winnow.trainer.runs.decisions.is_local", lambda path: False)
    keys = [card["key"] for card in cards(Review(run, refit=None), split="train")[:3]]
    for key in keys:
        Review(run, refit=None).decide(Change(labels={key: None}))
    assert exported_changes(run) == dict.fromkeys(keys)


@pytest.mark.parametrize("name", ["audit", "finished"])
def test_a_run_of_the_first_release_can_be_reviewed(name, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunFolder(tmp_path / name)
    run.info.write_text(run.info.read_text().replace("/tmp/version-1", str(tmp_path)))
    client = client_of(run)
    assert "of 96 labels look wrong" in client.get("/?token=secret").text
    found = client.post("/api/find?token=secret", json={"filters": {}, "limit": 1}).json
    (card,) = found["cards"]
    assert found["total"] == 104 and client.get(f"/image/{card['row']}?token=secret").status_code == 200
    client.post("/api/decide?token=secret", json={"labels": {card["key"]: None}})
    assert read_labels(export(run, labels=tmp_path / "fixed.csv")[0])[card["key"]] is None


def test_a_refit_reorders_what_is_left_and_keeps_the_original(run, dataset, tmp_path):
    other = read_parquet(make_run(tmp_path / "other", dataset, seed=1).labels)
    trusted = {}
    review = Review(run, refit=lambda _, decided: trusted.update(decided) or other)
    first, second, spare = cards(review, verdict="flagged")[:3]
    ids = review.gallery.labels.sample_id
    add_copies(run, dataset, [("copies", [int(ids[spare["row"]]), int(ids[first["row"]])])])
    review, before = Review(run, refit=review._refit), run.labels.read_bytes()
    review.decide(Change(labels={first["key"]: first["given"], second["key"]: None, spare["key"]: None}))
    review.refit()
    assert trusted == {first["key"]: first["given"], second["key"]: None}
    assert run.labels.read_bytes() == before

    settled = {first["key"], second["key"], spare["key"]}
    rows = other.sort_by("clean_probability").to_pylist()
    left = [row["key"] for row in rows if row["verdict"] != "clean" and row["key"] not in settled]
    review = Review(run, refit=None)
    assert [card["key"] for card in cards(review, verdict="flagged", decision="undecided")] == left
    assert exported_changes(run, apply="all").keys() == {*left, second["key"], spare["key"]}
    review.step("undo")
    assert cards(review, name=second["key"])[0] == second


def test_a_real_audit_is_refitted_and_exported_with_its_unlabelled_and_test_images(shapes_folder, tmp_path):
    source = shutil.copytree(shapes_folder, tmp_path / "source")
    for old, new in [
        ("train/blue/0", "train/unsure/0"),
        ("train/red/2", "train/unsure/2"),
        ("test/blue/0", "test/red/0"),
    ]:
        (source / new).parent.mkdir(exist_ok=True)
        (source / f"{old}.jpg").rename(source / f"{new}.jpg")
    audit(source, tmp_path / "run", unlabelled="unsure", settings=TINY)
    run = RunFolder(tmp_path / "run")
    review = Review(run, refit)
    assert [card["key"] for card in cards(review, verdict="flagged", split="test")] == ["test/red/0.jpg"]
    suggested = {"train/unsure/0.jpg": "blue", "train/unsure/2.jpg": "red"}
    assert {card["key"]: card["proposed"] for card in cards(review, verdict="unlabelled")} == suggested
    everything = exported_changes(run, apply="all")
    assert everything.items() > suggested.items() and "test/red/0.jpg" not in everything

    kept, changed, dropped, *left = cards(review, verdict="flagged", split="train")
    changes = {changed["key"]: changed["proposed"], dropped["key"]: None, "train/unsure/0.jpg": "blue"}
    others = {kept["key"]: kept["given"], "train/unsure/2.jpg": "unsure", "test/red/0.jpg": "blue"}
    review.decide(Change(labels=changes | others))
    review.refit()
    refitted = {row["key"]: row["verdict"] for row in read_parquet(refit_path(run)).to_pylist()}
    assert [refitted[card["key"]] for card in (kept, changed, dropped)] == list(VERDICTS)
    waiting = cards(review, verdict="flagged", decision="undecided")
    assert {card["key"] for card in waiting} == {card["key"] for card in left} and waiting != left
    for page in (review.page(), report(run.path).read_bytes()):
        assert f"<em>{len(left)}</em> of 98 labels still look wrong" in page.decode()
    assert exported_changes(run) == changes


def test_labels_that_cannot_be_judged_are_shown_without_chances_and_can_be_checked(dataset, tmp_path):
    review = Review(make_run(tmp_path, dataset, can_judge=False, evidence="training"), refit=None)
    found = cards(review, check=100)
    assert {(card["verdict"], card["givenChance"], card["proposedChance"]) for card in found} == {
        ("clean", None, None)
    }
    assert b'id="refit"' not in review.page()  # such a run keeps no features
    review.decide(Change(labels={card["key"]: card["given"] for card in found[1:]} | {found[0]["key"]: None}))
    assert review.state([])["status"]["check"]["rate"]["rate"] == pytest.approx(1 / 40)


def test_the_check_counts_only_answers_drawn_by_chance_and_is_exact_when_all_are_in(run):
    review = Review(run, refit=None)
    asked = cards(review, check=100)
    answers = {card["key"]: None if place % 4 == 0 else card["given"] for place, card in enumerate(asked)}
    review.decide(Change(labels={key: label for key, label in answers.items() if key != asked[3]["key"]}))
    assert review.state([])["status"]["check"] == {"answers": 3, "next": 40}
    review.decide(Change(labels=answers))
    check = review.state([])["status"]["check"]
    assert check["rate"] == pytest.approx({"rate": 0.25, "low": 0.25, "high": 0.25})
    assert check["remaining"]["high"] == 0


@pytest.mark.parametrize(("seen", "missed"), [(1, 0), (1, 0.1), (0, 0.05)])
def test_the_interval_covers_the_truth_even_if_the_audit_misses_errors(seen, missed):
    generator = np.random.default_rng(0)
    chance = seen * generator.beta(0.1, 0.6, 3000)
    wrong = generator.random(3000) < np.maximum(chance, missed)
    covered = 0
    for trial in range(200):
        check = GuidedCheck(chance, str(trial))
        estimate = check.estimate(wrong[check.order[:100]].astype(float))
        covered += estimate.low <= wrong.mean() <= estimate.high
    assert covered >= 180
