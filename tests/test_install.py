"""`make test-install`: what a user installs, in a fresh environment outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.tiny import ROOT, TINY, flags

pytestmark = pytest.mark.install


def test_the_wheel_and_a_git_url_each_run_the_main_job(shapes_folder, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, check=True):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stdout[-2000:] + result.stderr[-2000:]
        return result

    run("git", "clone", ROOT, "clone")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
    run(sys.executable, "-m", "venv", "env")
    pip, winnow = tmp_path / "env/bin/pip", tmp_path / "env/bin/winnow"
    try:
        for name, source in (
            ("wheel", next(tmp_path.glob("dist/*.whl"))),
            ("git", f"git+file://{tmp_path}/clone"),
        ):
            run(pip, "install", source)
            recipe = ["--config", "fine_grained_snscl.json", *flags(TINY)]
            trained = run(winnow, "train", "--data", shapes_folder, "--out", name, *recipe)
            assert "torchvision decoder" in trained.stdout and "Test accuracy" in trained.stdout
            assert "deepspeed" not in (trained.stdout + trained.stderr).lower()
            assert "Warning" not in trained.stderr
            assert "<script" in (tmp_path / name / "report.html").read_text()
            assert (
                "pip install onnx onnxscript"
                in run(winnow, "export", name, "--onnx", "a.onnx", check=False).stderr
            )
            run(pip, "uninstall", "--yes", "winnow")
    finally:
        shutil.rmtree(tmp_path / "env")  # several gigabytes
