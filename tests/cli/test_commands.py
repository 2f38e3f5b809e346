import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import MODEL, rows, run_cli, run_process, write_job

CONFIGS = Path(__file__).parents[2] / "configs"


def test_init_writes_a_job_that_checks_and_trains(tmp_path):
    assert run_cli("init", tmp_path / "new").code == 0
    job = tmp_path / "new" / "job.yaml"
    assert run_cli("check", job, "--verify", "--json").json == {"ok": True, "problems": []}
    result = run_cli("train", job, "train.epochs=2")
    assert result.code == 0
    assert "step 44/44, loss" in result.err and "samples/s" in result.err
    assert "accuracy" in result.out
    job.write_text("mine")
    assert (run_cli("init", job.parent).code, job.read_text()) == (2, "mine")


@pytest.mark.parametrize("words", [["digits_pipeline.yaml"], ["digits_fp16.yaml", "train.epochs=3"]])
def test_the_digits_reach_97_percent(tmp_path, words):
    result = run_cli("train", CONFIGS / words[0], *words[1:], f"train.output_dir={tmp_path}", "--json").json
    assert result["eval"]["rows"] == 360
    assert result["eval"]["accuracy"] >= 0.97


def test_the_scaling_configs_learn_the_same(tmp_path):
    words = ["train", CONFIGS / "digits_scaling.yaml", "train.steps=3", f"train.output_dir={tmp_path}"]
    results = [
        run_cli(*words, "--config", name, "--overwrite", "--json").json["eval"]
        for name in ("single", "pipelined", "replicated")
    ]
    assert results[1:] == [pytest.approx(results[0], abs=1e-4)] * 2


@pytest.mark.pretrained
def test_a_pretrained_encoder_is_split_by_config_and_learns(tmp_path):
    pytest.importorskip("transformers")
    result = run_cli(
        "train", CONFIGS / "minilm_sentiment.yaml", f"train.output_dir={tmp_path}", "--json"
    ).json
    assert result["eval"]["accuracy"] >= 0.8


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "JOB", "train.epoch=1"], ["train", "JOB", "loss=mes"]]
)
def test_help_and_config_errors_load_no_heavy_library(tmp_path, words):
    words = [str(write_job(tmp_path)) if word == "JOB" else word for word in words]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ipu_kit", *words], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if words == ["--help"] else 2)
    assert "click" in loaded and not loaded & {"torch", "onnx", "numpy", "rich"}


def test_stdout_holds_one_object_whatever_the_users_code_prints(tmp_path):
    noise = "import atexit, os\nprint('a')\nos.system('echo b')\natexit.register(print, 'c')\n"
    result = run_process("train", write_job(tmp_path, MODEL + noise), "--json")
    assert (result.code, result.json["device"], result.json["steps"]) == (0, "emulator", 12)
    assert {"a", "b", "c"} <= set(result.err.splitlines())


@pytest.mark.parametrize(
    ("code", "words", "exit_code", "expected"),
    [
        (MODEL, ["--nope"], 2, "--nope"),
        (MODEL, ["--resume", "--overwrite"], 2, "one of them"),
        (MODEL, ["model.factory=model.py:biuld"], 2, "Did you mean 'build'"),
        (MODEL, ["model.factory=no_such_package.models:build"], 2, "no module"),
        (MODEL, ["model.args.drop=0.1"], 2, "Did you mean 'dropout'"),
        (MODEL, ["model={onnx: model.py}"], 1, "ONNX"),
        (MODEL, ["data.train=model.py"], 2, "not a NumPy file"),
        (MODEL, ["train.output_dir=/dev/null/run"], 2, "train.output_dir"),
        (MODEL, ["strategy.scopes.4.ipu=1"], 2, "'4'"),
        (MODEL, ["strategy.device=ipu"], 1, "SDK"),
        (MODEL.replace("Linear(6", "Linear(5"), [], 1, "shapes"),
        ("def build(:", [], 1, "SyntaxError"),
        ("import no_such_package", [], 1, "model.py:1"),
        ("def build():\n    return {}['a']", [], 1, "model.py:2 with KeyError"),
        ("def build():\n    raise SystemExit(0)", [], 1, "SystemExit"),
        ("def build():\n    pass", [], 1, "returned NoneType"),
        ("import ipu_kit\ndef build():\n    raise ipu_kit.MachineFault('link down')", [], 75, "link down"),
        ("import signal\nsignal.raise_signal(signal.SIGTERM)", [], 75, "SIGTERM"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_mistake_is_one_message_and_an_exit_code(tmp_path, code, words, exit_code, expected):
    result = run_cli("train", write_job(tmp_path, code), *words, "--json")
    assert (result.code, result.json["ok"]) == (exit_code, False)
    assert expected in result.json["error"]["message"] and expected in result.err
    assert "Traceback" not in result.err and "unexpected" not in result.json["error"]["message"][:10]


def test_check_lists_the_problems_of_data_training_and_evaluation(tmp_path):
    job = write_job(tmp_path, eval_strategy={"accumulation_factor": 1})
    words = ["strategy.enable_pipelining=true", "strategy.scopes.3.ipu=1", "strategy.micro_batch_size=32"]
    result = run_cli("check", job, *words, "--json")
    messages = [problem["message"] for problem in result.json["problems"]]
    assert (result.code, len(messages)) == (2, 3)
    assert "50 rows" in messages[0] and "at least 3" in messages[1] and "In evaluation" in messages[2]
    assert not (tmp_path / "run").exists()


def test_infer_says_which_weights_it_used(tmp_path):
    job = write_job(tmp_path)
    untrained = run_cli("infer", job, "--json")
    assert untrained.json["checkpoint"] is None and "no checkpoint" in untrained.err
    trained = run_cli("train", job, "train.checkpoint_every=5", "--json").json
    assert run_cli("infer", job, "--json").json["eval"] == trained["eval"]
    early = run_cli("infer", job, "--checkpoint", tmp_path / "run/checkpoints/step-5", "--json").json
    assert untrained.json["eval"]["loss"] > early["eval"]["loss"] > trained["eval"]["loss"]

    np.save(tmp_path / "new.npy", rows(21, seed=1)["x"][:3])
    shutil.move(tmp_path / "run", tmp_path / "kept")
    words = ["infer", job, "--checkpoint", tmp_path / "kept", "-i", tmp_path / "new.npy", "--json", "-o"]
    assert run_cli(*words, tmp_path / "new.npy").code == 2
    result = run_cli(*words, tmp_path / "out.npz").json
    assert (result["outputs"], result["checkpoint"][-7:], "eval" in result) == (
        {"output": [3, 3]},
        "step-12",
        False,
    )


def test_compile_then_train_compiles_once_and_the_cache_can_be_pruned(tmp_path):
    job, cache = write_job(tmp_path), tmp_path / "cache"
    assert "cache_path" in run_cli("compile", job).err
    compiled = run_cli("compile", job, f"strategy.cache_path={cache}", "--json").json
    assert [status["hit"] for status in compiled["sessions"].values()] == [False, False]
    for command in ("train", "infer"):
        assert run_cli(command, job, f"strategy.cache_path={cache}", "optimizer.lr=0.3", "--json").json[
            "cache"
        ]["hit"]
    assert len(run_cli("cache", "list", cache, "--json").json["entries"]) == 2
    assert (
        run_cli("cache", "prune", cache).code
        == run_cli("cache", "prune", cache, "--max-size", "big").code
        == 2
    )
    assert (
        run_cli("cache", "prune", cache, "--older-than", "1", "--max-size", "1GB", "--json").json["removed"]
        == []
    )
    assert "2 entries" in run_cli("cache", "prune", cache, "--all").out
    assert "0 entries" in run_cli("cache", "list", cache).out
