"""A user's own `nn.Module` in place of a timm model."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import winnow
from tests.tiny import weights
from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.models.own_model import OwnModel, looks_trained
from winnow.trainer.runs.folder import RunFolder

SETTINGS = {
    "data.image_size": 16,
    "epochs": 3,
    "warmup_epochs": 2,
    "optimizer.lr": 0.01,
    "metrics.port": None,
}


class Net(nn.Module):
    """With what hand-written models do: `view`, a softmax, a layer under two names, and an idle one."""

    def __init__(self, classes=4):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 4, stride=4)
        self.out = nn.Linear(64, classes)
        self.alias = self.out
        self.idle = nn.Linear(2, 2)

    def forward(self, images):
        return self.out(self.conv(images).relu().view(len(images), -1)).log_softmax(dim=1)


def holds(module, run):
    return all(torch.equal(module.state_dict()[name], saved) for name, saved in weights(run.path).items())


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    torch.manual_seed(0)
    run, module = RunFolder(tmp_path_factory.mktemp("own")), Net()
    winnow.train(winnow.Dataset(shapes), run.path, model=module, settings=SETTINGS)
    return run, module


def test_the_module_learns_and_holds_the_delivered_weights(trained):
    run, module = trained
    assert run.read_summary().test_accuracy > 0.9
    assert holds(module, run) and not module.out._forward_pre_hooks
    assert run.read_config()["model"]["pretrained"] is False


def test_predict_and_evaluate_borrow_only_the_code(trained, shapes_folder):
    run, fresh = trained[0], Net()
    before = copy.deepcopy(fresh)
    rows = winnow.predict(run.path, shapes_folder / "test", model=fresh)
    accuracy = sum(key.startswith(label) for key, label, _ in rows) / len(rows)
    assert accuracy == pytest.approx(run.read_summary().test_accuracy)
    assert winnow.evaluate(run.path, shapes_folder, model=fresh).accuracy == pytest.approx(accuracy)
    assert torch.equal(fresh.out.weight, before.out.weight)
    for model, message in ((None, "pass that module as `model`"), (Net(5), "Pass that module")):
        with pytest.raises(WinnowError, match=message):
            winnow.predict(run.path, shapes_folder / "test", model=model)


def test_a_meta_learner_trains_it(shapes_folder, tmp_path):
    data = winnow.pack(shapes_folder / "test", tmp_path / "data", trusted=shapes_folder / "test")
    settings = SETTINGS | {"epochs": 1, "warmup_epochs": 0}
    winnow.train(data, tmp_path / "run", method="mlc", model=(module := Net()), settings=settings)
    assert holds(module, RunFolder(tmp_path / "run"))


def test_export_writes_the_labels_and_says_where_the_weights_are(trained, tmp_path):
    run = trained[0]
    assert [path.name for path in winnow.export(run.path, out=tmp_path)] == ["labels.csv", "labels.parquet"]
    with pytest.raises(WinnowError, match=r"load .*model\.safetensors into it"):
        winnow.export(run.path, timm=tmp_path / "timm")


def test_only_the_same_module_resumes(trained, shapes):
    run, module = trained
    run.summary.unlink()
    for model, message in ((None, "pass that module as `model`"), (Net(5), "model.name was")):
        with pytest.raises(WinnowError, match=message):
            winnow.train(shapes, run.path, model=model)
    for _ in ("from the checkpoint", "finished"):
        winnow.train(shapes, run.path, model=(fresh := Net()))
        assert torch.equal(fresh.conv.weight, module.conv.weight)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(10), r"10 outputs.*Replace its layer 'out' by nn.Linear\(64, 4\)"),
        (nn.Sequential(nn.Flatten(), nn.Linear(5, 4)), "set data.image_size"),
        (nn.Conv2d(3, 4, 16), "output of its last nn.Linear"),
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.Tanh()), "output of its last nn.Linear"),
    ],
)
def test_a_module_that_does_not_fit_is_told_what_to_change(module, message):
    with pytest.raises(WinnowError, match=message):
        OwnModel(module, 4, 16)


@pytest.mark.parametrize(
    "module",
    [
        torchvision.models.shufflenet_v2_x0_5(num_classes=4),
        timm.create_model("test_vit", num_classes=4, img_size=32),
    ],
    ids=["torchvision", "timm"],
)
def test_a_librarys_model_gives_its_own_logits(module):
    maker = OwnModel(module.eval(), 4, 32)
    first, second, images = maker.new_network(), maker.new_network(), torch.rand(2, 3, 32, 32) * 255
    torch.testing.assert_close(first(images)[1], module((images - first.mean) / first.std))
    assert not torch.equal(first.classifier.weight, second.classifier.weight)
    assert not looks_trained(module)
    for parameter in module.parameters():
        parameter.data += torch.rand_like(parameter)
    assert looks_trained(module)
