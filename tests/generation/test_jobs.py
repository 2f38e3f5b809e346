"""`ipu-kit generate`, and the other commands on a job that generates."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from support.cli import Outcome, run_cli
from support.language_models import language_model, word_tokenizer

from ipu_kit.config.yaml import dump_yaml

FIXTURE = Path(__file__).parents[1] / "data" / "generator-bundle-format-1"


def write_job(folder, **sections):
    (folder / "job.yaml").write_text(dump_yaml({"strategy": {"device": "emulator"}, **sections}))
    return folder / "job.yaml"


def saved(folder):
    model = language_model("gpt2", n_layer=1, n_positions=32)
    model.save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    return model


def text_of(model, count):
    return "".join(
        f" w{token}" for token in model.generate(torch.tensor([[5, 6]]), max_new_tokens=count)[0, 2:]
    )


def without_transformers(*words):
    program = "import sys; sys.modules['transformers'] = None; from ipu_kit.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True)
    return Outcome(done.returncode, done.stdout, done.stderr)


def test_a_bundle_streams_a_chat_without_transformers(tmp_path):
    recorded, job = (
        json.loads(FIXTURE.with_suffix(".json").read_text()),
        write_job(tmp_path, model={"bundle": str(FIXTURE)}),
    )
    result = without_transformers(
        "generate", job, "--chat", "--prompt", recorded["chat"][0]["content"], "--max-new-tokens", 5
    )
    assert (result.code, result.out) == (0, f" {recorded['answer']}\n")
    too_long = run_cli("generate", job, "--prompt", "w5", "--max-new-tokens", 50)
    assert too_long.code == 2 and "max_length" in too_long.err and too_long.out == ""


def test_a_job_with_only_a_model_is_checked_planned_compiled_and_exported(tmp_path):
    model, job = saved(tmp_path), write_job(tmp_path, model={"hf": "model"})
    assert run_cli("check", job, "--json").json["problems"] == []
    assert (
        run_cli("plan", job, "generate.batch_size=3", "--json").json["ipus"][0]["cache"]
        == 2 * 3 * 32 * 16 * 4
    )
    assert list(
        run_cli("compile", job, f"strategy.cache_path={tmp_path}/cache", "--json").json["sessions"]
    ) == ["generate"]
    assert run_cli("export", job, "-o", tmp_path / "bundle", "generate.defaults.max_new_tokens=4").code == 0
    result = run_cli("generate", tmp_path / "bundle" / "job.yaml", "--prompt", "w5 w6", "--json").json
    assert (result["text"], result["finish_reason"]) == (text_of(model, 4), "length")


def test_a_fine_tuned_model_generates_from_its_run_and_from_its_bundle(tmp_path):
    model, ids = saved(tmp_path), np.tile(np.arange(5, 11), (8, 1))
    np.savez(tmp_path / "train.npz", input_ids=ids, labels=ids)
    sections = {
        "data": {"train": "train.npz"},
        "optimizer": {"name": "adam", "lr": 0.1},
        "train": {"steps": 3},
    }
    strategy = {"device": "emulator", "micro_batch_size": 2, "accumulation_factor": 2}
    job = write_job(
        tmp_path, model={"hf": "model", "class": "AutoModelForCausalLM"}, strategy=strategy, **sections
    )
    checkpoint, before = run_cli("train", job, "--json").json["checkpoint"], text_of(model, 4)
    model.load_state_dict(load_file(f"{checkpoint}/weights.safetensors"), strict=False)
    assert run_cli("export", job, "-o", tmp_path / "bundle", "--checkpoint", checkpoint).code == 0
    for path in (job, tmp_path / "bundle" / "job.yaml"):
        result = run_cli("generate", path, "--prompt", "w5 w6", "--max-new-tokens", 4, "--json")
        assert result.json["text"] == text_of(model, 4) != before and "leaves out" not in result.err
