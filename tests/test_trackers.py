"""Against the trackers' own readers, on files. MLflow's and W&B's tests run where those are installed."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.tiny import ONE_RANK, TINY
from winnow import WinnowError, train
from winnow.trainer.runs.folder import EpochMetrics, RunFolder
from winnow.trainer.telemetry import trackers


def history(epochs):
    speeds = {"seconds": 1, "images_per_second": 1, "data_wait_share": 0, "learning_rate": 1}
    return [
        EpochMetrics(epoch=epoch, losses={"total": 1 / epoch}, estimated_noise_rate=0.25, **speeds)
        for epoch in range(1, epochs + 1)
    ]


def stop_and_resume(name, run):
    with pytest.raises(KeyboardInterrupt), trackers.tracking(name, run, {"seed": 1}, ONE_RANK) as track:
        track(history(1))
        raise KeyboardInterrupt
    with trackers.tracking(name, run, {"seed": 1}, ONE_RANK) as track:
        track(history(1))
        track(history(2))


def curves(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_one_setting_sends_every_epoch_to_tensorboard(shapes, tmp_path):
    train(shapes, tmp_path, method="ce", settings=TINY | {"epochs": 2, "metrics.tracker": "tensorboard"})
    found, epochs = curves(tmp_path), RunFolder(tmp_path).read_metrics()
    assert found["loss/total"] == [(each.epoch, pytest.approx(each.losses["total"])) for each in epochs]
    for name in ("test_accuracy", "estimated_noise_rate"):
        assert found[name] == [(each.epoch, pytest.approx(getattr(each, name))) for each in epochs]
    assert len(epochs) == 2 and "val_accuracy" not in found


@pytest.mark.parametrize("is_local", [True, False])
def test_a_resumed_run_has_each_epoch_once(tmp_path, monkeypatch, is_local):
    monkeypatch.setattr(trackers, "is_local", lambda path: is_local)
    stop_and_resume("tensorboard", RunFolder(tmp_path))
    assert curves(tmp_path)["loss/total"] == [(1, 1), (2, 0.5)]


def test_an_outage_loses_nothing(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    with trackers.tracking("tensorboard", RunFolder(tmp_path), {}, ONE_RANK) as track:
        track(history(1)).result()
        (tmp_path / "tensorboard").unlink()
        track(history(2))
    assert "Could not send metrics" in caplog.text
    assert curves(tmp_path)["loss/total"] == [(1, 1), (2, 0.5)]


def test_a_missing_client_is_named_before_any_work(shapes_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(WinnowError, match="pip install mlflow"):
        train(shapes_folder, tmp_path / "run", settings=TINY | {"metrics.tracker": "mlflow"})
    assert not (tmp_path / "run").exists()


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    client = pytest.importorskip("mlflow").MlflowClient()
    stop_and_resume("mlflow", RunFolder(tmp_path / "first"))
    (run,) = client.search_runs([client.get_experiment_by_name("winnow").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params) == ("first", "FINISHED", {"seed": "1"})
    losses = client.get_metric_history(run.info.run_id, "loss/total")
    assert [(each.step, each.value) for each in losses] == [(1, 1), (2, 0.5)]


def test_weights_and_biases(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb = pytest.importorskip("wandb")
    sent, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, *a, **k: (log(run, *a, **k), sent.append((run.id, dict(run.summary))))
    )
    try:
        stop_and_resume("wandb", RunFolder(tmp_path / "first"))
    finally:
        wandb.teardown()
    assert len({run_id for run_id, _ in sent}) == 1
    assert (sent[-1][1]["_step"], sent[-1][1]["loss/total"]) == (2, 0.5)
