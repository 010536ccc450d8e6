"""One patient's or photographer's images stay on one side of every hold-out."""

import csv
import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import winnow
from tests.tiny import CPU, ONE_RANK, TINY, flags, with_weights
from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.index import Samples as Rows
from winnow.data_pipelines.sources.groups import group_numbers
from winnow.trainer.audit.folds import FoldedRidge
from winnow.trainer.audit.label_audit import Samples, audit_features
from winnow.trainer.audit.soft_labels import SoftLabels
from winnow.trainer.audit.verdicts import judge
from winnow.trainer.cli import main
from winnow.trainer.models.feature_file import FeatureFile
from winnow.trainer.recipes.loading import load_recipe
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.data import load_data
from winnow.trainer.training.groups import joined_groups
from winnow.trainer.training.hold_outs import lent_by_val, with_val_from_train
from winnow.trainer.training.refit import refit

ONE_EPOCH = {"epochs": 1, "data.workers": 1, "metrics.port": None}


def features_of(truth, groups, group_spread):
    rng = np.random.default_rng(0)
    classes, people = (rng.normal(size=(numbers.max() + 1, 32))[numbers] for numbers in (truth, groups))
    return classes + group_spread * people + 0.7 * rng.normal(size=classes.shape)


def flagged(features, labels, groups=None):
    rows = torch.arange(len(labels))
    together = None if groups is None else torch.tensor(groups)
    samples = Samples(torch.tensor(labels), rows * 0, rows, together=together)
    audit = audit_features(features, samples, int(labels.max()) + 1, ONE_RANK)
    assert audit.can_judge
    return judge(audit.posterior, labels).verdict > 0


def rows_of(labels, digests=None):
    ids = np.arange(len(labels))
    return Rows(ids, labels, *[ids] * 4, ids if digests is None else digests, ids, ids)


def held_for_val(labels, groups, share, digests=None, seed=0):
    rows = rows_of(labels, digests)
    return np.isin(
        rows.id, with_val_from_train({"train": rows, "val": rows[:0]}, groups, share, seed)["val"].id
    )


def test_groups_are_joined_through_any_chain():
    assert joined_groups(np.array([7, 7, 8, 8, 9]), np.array([1, 2, 2, 3, 7])).tolist() == [0, 0, 0, 0, 1]


def test_a_folds_scores_equal_a_refit_without_it():
    torch.manual_seed(0)
    features, labels, folds = (
        torch.randn(40, 5).half().float(),
        torch.randint(3, (40, 1)),
        torch.arange(40) % 4,
    )
    soft, basis = SoftLabels(labels, torch.ones(40, 1)), torch.randn(5, 5)
    with FeatureFile(5, CPU) as file:
        file.append(torch.arange(40), features)
        ridge = FoldedRidge(file, folds >= 0, torch.tensor([0.5]), ONE_RANK, basis, folds)
        moments = ridge.moments(soft, 3)
        ((_, scores),) = ridge.held_out_scores(moments, 0, soft)
    design = torch.cat([features @ basis, torch.ones(40, 1)], dim=1)
    penalty = torch.diag(torch.tensor([1.0] * 5 + [0.0])) * 0.5 * design.var(dim=0, correction=0).sum()
    others, targets = design[folds != 1], soft.dense(torch.arange(40), 3)[folds != 1]
    refit = torch.linalg.solve(others.T @ others + penalty, others.T @ targets)
    assert torch.allclose(scores[folds == 1] + moments.means, design[folds == 1] @ refit, atol=1e-3)


def test_a_group_cannot_vouch_for_its_own_wrong_labels():
    groups = np.arange(800) // 10
    truth, wrong = groups % 4, groups < 8
    features, labels = features_of(truth, groups, 1.2), (truth + wrong * (1 + groups // 4)) % 4
    together = flagged(features, labels, groups)
    assert flagged(features, labels)[wrong].mean() < 0.5
    assert together[wrong].mean() > 0.8
    assert together[~wrong].mean() < 0.03


@pytest.mark.parametrize("noise", [0.0, 0.4])
@pytest.mark.parametrize("layout", ["one class", "every class", "all images"])
def test_a_group_that_holds_a_whole_class_does_not_make_it_look_wrong(layout, noise):
    rng, truth = np.random.default_rng(1), np.arange(480) % 6
    groups = {
        "one class": (truth > 0) * (1 + np.arange(480) // 24),
        "every class": truth,
        "all images": truth * 0,
    }
    labels = (truth + rng.integers(1, 6, 480) * (rng.random(480) < noise)) % 6
    found = flagged(features_of(truth, groups[layout], 0.3), labels, groups[layout])
    assert (found == (labels != truth))[truth == 0].mean() > 0.95
    assert (found == (labels != truth)).mean() > 0.95


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("one_class_each", [True, False])
def test_val_takes_whole_groups_and_copies_and_about_its_share(one_class_each, seed):
    rng = np.random.default_rng(seed)
    groups = np.where(np.arange(2000) < 1500, rng.integers(100, size=2000), 100 + np.arange(2000))
    labels, digests = groups % 5 if one_class_each else rng.integers(5, size=2000), np.arange(2000)
    digests[-200:] = digests[-400:-200]
    held = held_for_val(labels, groups, 0.2, digests, seed)
    for numbers in (groups, digests):
        assert not set(numbers[held]) & set(numbers[~held])
    assert np.allclose(np.bincount(labels, held) / np.bincount(labels), 0.2, atol=0.04)
    lent = lent_by_val(rows_of(labels), groups, 100, seed)
    assert lent.any()
    assert not set(groups[lent]) & set(groups[~lent])


def test_val_never_takes_a_class_whole():
    labels = np.arange(100) // 25
    groups = np.where(labels == 0, 0, np.arange(100) // 5)
    assert 0 not in labels[held_for_val(labels, groups, 0.6)]
    with pytest.raises(WinnowError, match="no whole group"):
        held_for_val(labels, labels, 0.6)


def patient_of(name):
    """Of the images of `shapes_folder`. The first four have no patient; p1 to p5 have test images too."""
    number = int(name.rpartition("/")[2].partition(".")[0].rpartition("-")[2]) // 4
    return f"p{number}" if number else ""


def write_table(file, header, rows):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return file


def as_table(images, folder):
    rows = [(image, image.parent.name, image.parents[1].name, patient_of(str(image))) for image in images]
    return write_table(folder / "table.csv", ("path", "colour", "split", "Patient ID"), rows)


def as_class_folders(images, folder):
    root = shutil.copytree(images[0].parents[2], folder / "photos")
    rows = [(image.relative_to(image.parents[2]), patient_of(str(image))) for image in images]
    write_table(root / "patients.csv", ("path", "patient_id"), rows)
    return root


def as_shards(images, folder):
    for image in images:
        with tarfile.open(folder / f"{image.parents[1].name}.tar", "a") as tar:
            name = f"{image.parents[1].name}-{image.stem}"
            record = json.dumps({"label": image.parent.name, "patient_id": patient_of(name)}).encode()
            tar.add(image, f"{name}.jpg")
            member = tarfile.TarInfo(f"{name}.json")
            member.size = len(record)
            tar.addfile(member, io.BytesIO(record))
    return f"{folder}/*.tar"


@pytest.fixture
def images(shapes_folder):
    return sorted(shapes_folder.rglob("*.jpg"))


@pytest.mark.parametrize("layout", [as_table, as_class_folders, as_shards])
def test_a_packed_data_set_remembers_its_groups(layout, images, tmp_path):
    dataset = winnow.pack(layout(images, tmp_path), tmp_path / "packed", group_column="patient_id")
    data = load_data(dataset, load_recipe(None, {"data.val_share": 0.2}))
    patients = [patient_of(key) or key for key in dataset.keys.take(data.everything.id).to_pylist()]
    assert (
        len(set(zip(patients, data.groups, strict=True))) == len(set(patients)) == len(set(data.groups)) == 32
    )
    assert len(data.splits["val"]) == 20
    assert not data.shares_a_group("val").any()
    assert len(set(load_data(dataset, load_recipe(None, {"data.group_column": ""})).groups)) == 122


@pytest.fixture(scope="module")
def grouped_run(shapes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grouped")
    table = as_table(sorted(shapes_folder.rglob("*.jpg")), folder)
    winnow.train(table, folder / "run", method="ce", group_column="patient_id", settings=TINY | {"epochs": 1})
    return folder / "run"


def as_packed(images, folder):
    return winnow.pack(as_table(images, folder), folder / "packed", label_column="colour").folder


@pytest.mark.parametrize("layout", [as_table, as_class_folders, as_shards, as_packed])
def test_a_run_on_new_data_takes_the_earlier_runs_group_column(grouped_run, layout, images, tmp_path):
    source, run = layout(images, tmp_path), RunFolder(tmp_path / "run")
    for _ in ("trained", "resumed"):
        run.summary.unlink(missing_ok=True)
        summary = winnow.train(source, run.path, start_from=grouped_run, method="ce", settings=ONE_EPOCH)
        assert summary.shared_groups == {"test": 18}


def test_new_data_without_that_column_is_warned_of(grouped_run, shapes_folder, tmp_path, caplog):
    summary = winnow.train(shapes_folder, tmp_path, start_from=grouped_run, method="ce", settings=ONE_EPOCH)
    assert not summary.shared_groups and "kept the groups of 'patient_id' together" in caplog.text


def test_blank_cells_are_no_group_and_each_table_may_spell_the_column_its_own_way():
    columns = pa.table({"Owner": ["7", " 7 ", "", None, None], "owner": [None, None, None, 7.0, np.nan]})
    numbers = group_numbers(columns, "owner", "table")
    assert numbers.tolist() == [0, 0, -1, 0, -1]
    with pytest.raises(WinnowError, match="blank for every image"):
        group_numbers(columns.slice(4), "owner", "table")


def test_a_missing_column_is_refused_before_any_image_is_packed(images, shapes, tmp_path):
    with pytest.raises(WinnowError, match=r"no column 'patient'.*Patient ID"):
        winnow.pack(
            as_table(images, tmp_path), tmp_path / "packed", label_column="colour", group_column="patient"
        )
    assert not list(tmp_path.glob("packed/*.tar"))
    with pytest.raises(WinnowError, match="no column 'patient'"):
        winnow.audit(shapes, tmp_path / "run", group_column="patient")


def test_a_run_takes_groups_from_a_packed_column_and_reports_those_that_reach_the_test_split(
    images, tmp_path, capsys
):
    packed = winnow.pack(as_table(images, tmp_path), tmp_path / "packed", label_column="colour").folder
    settings = with_weights(TINY["model.name"], tmp_path) | {"data.image_size": 32, "metrics.port": None}
    run = RunFolder(tmp_path / "run")
    command = ["audit", f"--data={packed}", f"--out={run.path}", *flags(settings)]
    assert main([*command, "--group-column=patient id"]) == 0
    assert run.read_summary().shared_groups == {"test": 18}
    printed = "".join(capsys.readouterr())
    assert "Leak: 18 test images are in a group" in printed
    assert "no effect" not in printed
    assert "in a group that has training images too" in run.report.read_text()
    assert not len(pq.read_table(run.duplicates))
    judged = pq.read_table(run.labels)["clean_probability"].to_numpy()
    assert np.allclose(refit(run, {})["clean_probability"].to_numpy(), judged, atol=1e-3)
    assert main(command) == 0
    with pytest.raises(WinnowError, match=r"data\.group_column was"):
        winnow.audit(packed, run.path, group_column="", settings=settings)


def test_two_ranks_judge_groups_as_one_does(images, jobs, tmp_path):
    data = winnow.pack(as_table(images, tmp_path), tmp_path / "packed", group_column="patient_id").folder
    settings = {"audit_only": True, "runtime.precision": "fp32"}
    jobs.start(ranks=2, data=data, settings=settings).expect(0)
    winnow.audit(
        data, tmp_path / "alone", settings=TINY | with_weights(TINY["model.name"], tmp_path) | settings
    )
    one, two = (
        pq.read_table(run / "labels.parquet")["clean_probability"] for run in (tmp_path / "alone", jobs.out)
    )
    assert min(one.to_pylist()) < 0.5
    assert one.to_pylist() == pytest.approx(two.to_pylist(), abs=0.002)


@pytest.mark.parametrize(
    ("flag", "passed_on"),
    [("--pack=table.csv", "--group-column=who"), ("--data=d", "--set=data.group_column=who")],
)
def test_a_cluster_job_gets_the_column(flag, passed_on, capsys):
    assert main(["k8s", "--image=winnow", "--out=out", flag, "--group-column=who"]) == 0
    assert passed_on in capsys.readouterr().out
