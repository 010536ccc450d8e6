"""`make test-gpu`."""

import warnings

import pytest
import torch

from tests.servers import library
from tests.tiny import TINY, crops_by_pillow, run, smooth_photographs, train_command
from winnow import audit, predict, train
from winnow.data_pipelines.loading.decoders import make_decoder
from winnow.trainer.runs.folder import RunFolder
from winnow.trainer.training.engine import Engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

LEARNS = TINY | {"epochs": 8, "warmup_epochs": 2}


@pytest.mark.parametrize("name", ["dali", "torchcodec"])
def test_gpu_decoders_show_what_pillow_shows(name):
    library("nvidia.dali" if name == "dali" else "torchcodec")
    images, boxes = smooth_photographs()
    decoded = make_decoder(name, torch.device("cuda", 0), 2)(images, boxes, 48)
    assert decoded.is_cuda
    assert (decoded.cpu().float() - crops_by_pillow(images, boxes, 48)).abs().mean(dim=(2, 3, 4)).max() < 2


def test_convolutions_run_in_bf16_and_channels_last(shapes, tmp_path):
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and module.training:
            seen.add(
                (output.device.type, output.dtype, output.is_contiguous(memory_format=torch.channels_last))
            )

    with torch.nn.modules.module.register_module_forward_hook(note):
        train(shapes, tmp_path, method="ce+snscl", settings=TINY)
    assert seen == {("cuda", torch.bfloat16, True)}


def test_a_step_never_waits_for_the_gpu(shapes, tmp_path, monkeypatch):
    waits = []

    def watched(*arguments, step=Engine.step, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            result = step(*arguments, **options)
            torch.cuda.set_sync_debug_mode("default")
        # The loader's thread may wait; it runs beside the step.
        waits.append([w for w in caught if "synchroniz" in str(w.message) and "trainer" in w.filename])
        return result

    monkeypatch.setattr(Engine, "step", watched)
    train(shapes, tmp_path, method="ce+snscl", settings=TINY)
    assert len(waits) == 21 and not any(waits[2:])


@pytest.mark.parametrize("mode", ["off", "default", "reduce-overhead"])
def test_training_and_prediction_work(shapes, shapes_folder, tmp_path, mode):
    summary = train(shapes, tmp_path, method="ce+snscl", settings=LEARNS | {"runtime.compile": mode})
    assert summary.test_accuracy > 0.8 and summary.detection.f1 > 0.8
    assert len(predict(tmp_path, shapes_folder / "test")) == 22


def test_the_audit_works(shapes, tmp_path):
    assert audit(shapes, tmp_path, settings=TINY).detection.f1 > 0.8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_together(shapes, tmp_path):
    result = run(train_command(shapes, tmp_path, settings=LEARNS, ranks=2))
    assert result.returncode == 0, result.stderr
    assert RunFolder(tmp_path).read_summary().test_accuracy > 0.8
