import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_an_installed_wheel_starts_a_job_and_trains_it(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ipu_kit", source / "ipu_kit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    shipped = {path.relative_to(source) for path in (source / "ipu_kit").rglob("*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", site, source], check=True
    )
    assert [path for path in shipped if not (site / path).exists()] == []

    def ipu_kit(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        command = [site / "bin" / "ipu-kit", *arguments, "--json"]
        return json.loads(
            subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE).stdout
        )

    assert ipu_kit("init", "first")["ok"]
    assert ipu_kit("train", "first/job.yaml", "train.steps=2")["steps"] == 2
