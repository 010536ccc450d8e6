"""The manual's commands, as written, on a small folder of photos with a tiny model."""

import re
import shlex
import shutil
from unittest.mock import Mock

import pytest
import yaml

from tests.tiny import ROOT
from winnow.trainer.cli import main
from winnow.trainer.commands import review, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = {"model.name": "test_resnet", "model.pretrained": False, "data.image_size": 32, "epochs": 2}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def photos(shapes_folder, tmp_path, monkeypatch):
    shutil.copytree(shapes_folder, tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    load = train.load_request
    monkeypatch.setattr(train, "load_request", lambda config, settings: load(config, SMALL | settings))


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/evaluation.md", "docs/audit.md", "docs/report.md"]
)
def test_the_commands_run(photos, page, monkeypatch):
    monkeypatch.setattr(review, "Event", Mock)  # or it would serve until Ctrl-C
    if page == "docs/report.md":
        for out in ("run", "runs/ce", "runs/auto"):
            train.train("photos", out)
    lines = [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("winnow ")
    ]
    assert lines
    for line in lines:
        line = line.replace("--decisions decisions-run.json", "")  # a browser writes that file
        assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_the_cluster_commands_print_jobs(capsys):
    page = (ROOT / "docs/cluster.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^ +winnow (k8s [^|\n]*)", page, re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        assert main(shlex.split(command)) == 0, command
        assert "Job" in [each["kind"] for each in yaml.safe_load_all(capsys.readouterr().out)]


def test_the_python_example_runs(photos, tmp_path):
    exec(blocks("docs/api.md", "python")[0], {})
    assert (tmp_path / "api_run/export/labels.csv").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
