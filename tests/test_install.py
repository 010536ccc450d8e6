"""`make test-install`: what a user installs, in a fresh environment outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.tiny import ROOT, TINY, flags

pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_main_job(source, shapes_folder, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, check=True):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stdout[-2000:] + result.stderr[-2000:]
        return result

    run("git", "clone", ROOT, "clone")
    package = f"git+file://{tmp_path}/clone"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        package = next(tmp_path.glob("dist/*.whl"))
    run(sys.executable, "-m", "venv", "env")
    winnow = tmp_path / "env/bin/winnow"
    try:
        run(tmp_path / "env/bin/pip", "install", package)
        installed = next(tmp_path.glob("env/lib/*/site-packages/winnow_trainer-*/top_level.txt"))
        assert installed.read_text().split() == ["winnow"]
        (tmp_path / "trainer.py").write_text("raise SystemExit('the wrong module')")
        run(tmp_path / "env/bin/python", "-c", "import winnow; winnow.train")
        recipe = ["--config", "fine_grained_snscl.json", *flags(TINY)]
        trained = run(winnow, "train", "--data", shapes_folder, "--out", "run", *recipe)
        assert "pillow decoder" in trained.stdout and "Test accuracy" in trained.stdout
        assert "deepspeed" not in (trained.stdout + trained.stderr).lower()
        assert "Warning" not in trained.stderr
        assert "<script" in (tmp_path / "run/report.html").read_text()
        exported = run(winnow, "export", "run", "--onnx", "a.onnx", check=False)
        assert "pip install onnx onnxscript" in exported.stderr
    finally:
        shutil.rmtree(tmp_path / "env")  # several gigabytes
