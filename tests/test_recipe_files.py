import subprocess
import sys

import pytest

from tests.tiny import ROOT
from winnow import WinnowError
from winnow.trainer.cli import COMMANDS, main
from winnow.trainer.recipes.loading import load_recipe, recipe_class
from winnow.trainer.recipes.reference import settings_reference


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": "3"}, "no setting epoch. Did you mean epochs"),
        ({"modle.name": "x"}, "no setting modle.name. Did you mean model.name"),
        ({"lr": "0.1"}, "Did you mean optimizer.lr"),
        ({"snscl.queue": "8"}, "Did you mean snscl.queue_size"),
        ({"epochs": "three"}, "epochs: Input should be a valid integer, not 'three'"),
        ({"epochs": "-1"}, "epochs: Input should be greater"),
        ({"optimizer.lr": "NaN"}, "optimizer.lr: Input should be a finite number"),
        ({"noise.rate": "0.4"}, "set noise.kind too"),
        ({"noise.kind": "symmetric"}, "set noise.rate too"),
        ({"method": "ce+snsc"}, r"Did you mean 'ce\+snscl'"),
        ({"model.name": "resnet51x"}, "timm has no model 'resnet51x'"),
        ({"deepspeed.bf16.enabled": "true"}, "Use runtime.precision"),
        ({"deepspeed.zero_optimization.stage": "2"}, "only stage 0"),
    ],
)
def test_a_mistake_names_its_key(settings, message):
    with pytest.raises(WinnowError, match=message):
        load_recipe(settings=settings)


def test_flags_are_read_by_their_settings_type():
    given = {"out": "2024", "optimizer.lr": "1e-3", "model.pretrained": "False", "metrics.port": "null"}
    recipe = load_recipe(settings=given)
    assert (recipe.out, recipe.optimizer.lr, recipe.model.pretrained, recipe.metrics.port) == (
        "2024",
        1e-3,
        False,
        None,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_by_a_windows_editor_loads(tmp_path, encoding):
    text = '{\r\n"extends": "clothing1m_snscl.json",\r\n"out": "café", "data": {"flip": false}\r\n}'
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    recipe = load_recipe(tmp_path / "mine.json", {"epochs": 2})
    assert (recipe.out, recipe.epochs, recipe.data.flip, recipe.data.image_size) == ("café", 2, False, 224)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epochs": 1,}', "line 1 column 1[34]"),
        ('{"epochs": 1, "epochs": 2}', "'epochs' is set twice"),
        ('{"epochs": "1"}', "epochs: Input should be a valid integer"),
        ('{"model.name": "resnet18"}', 'write model.name as {"model": {"name": "resnet18"}}'),
        ('{"extends": "mine.json"}', "extends itself"),
        ("[]", "one JSON object"),
    ],
)
def test_a_broken_recipe_says_why(tmp_path, text, message):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(WinnowError, match=message):
        load_recipe(tmp_path / "mine.json")


def test_the_settings_reference_is_current_and_complete():
    assert (ROOT / "docs" / "settings.md").read_text() == settings_reference(), "run `make docs`"
    assert "|  |" not in settings_reference()
    assert "snscl" in recipe_class().model_fields


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"winnow {command} " in capsys.readouterr().out.partition("\nexample")[2]


def test_help_imports_nothing_heavy():
    program = "import sys, winnow.trainer.cli as cli; cli.build_parser();"
    program += "print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).strip() == "set()"
