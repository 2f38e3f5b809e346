"""`ipu-kit serve` and `bench` on jobs, against transformers and torch."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import tritonclient.http as triton
from support.cli import COMMAND, rows, run_cli, write_job
from support.language_models import word_tokenizer
from support.servers import Client, answer, tensors, wait_until

from ipu_kit.config.yaml import dump_yaml
from ipu_kit.job import load_job
from ipu_kit.job.serving import serve_job
from ipu_kit.serving import Server
from ipu_kit.session.checkpoint import read_checkpoint

transformers = pytest.importorskip("transformers")
GENERATOR = Path(__file__).parents[1] / "data" / "generator-bundle-format-1"
TEXTS = ["w5 w6 w7", "w9", "w20 w21 w22 w23 w24 w25", "w8 w8", "w99 w3"]


def job_file(folder, **sections):
    path = folder / "text.yaml"
    path.write_text(dump_yaml({"strategy": {"device": "emulator", "micro_batch_size": 2}, **sections}))
    return path


def saved_bert(folder, kind="BertModel", **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=150, max_position_embeddings=8, initializer_range=0.5, **sizes, **options
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).eval().requires_grad_(False)
    model.save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    return model


def ids_of(text):
    return torch.tensor([[int(word[1:]) for word in text.split()]])


@contextmanager
def serving_job(path, **options):
    with Server("m", port=0) as server, ThreadPoolExecutor(1) as pool:
        client, ending = (
            Client(server.port),
            pool.submit(serve_job, load_job(path, purpose="serve"), server, **options),
        )
        try:
            wait_until(lambda: client.call("/health")[0] == 200 or (ending.done() and ending.result()))
            yield client
        finally:
            server.stop()


def test_an_encoder_with_no_data_serves_embeddings_and_states(tmp_path):
    model = saved_bert(tmp_path)
    states = [model(ids_of(text)).last_hidden_state for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.cat([each.mean(1) for each in states]))
    with serving_job(job_file(tmp_path, model={"hf": "model"})) as client:
        create = client.openai().embeddings.create
        result = create(model="m", input=TEXTS)
        np.testing.assert_allclose([item.embedding for item in result.data], expected, atol=1e-5)
        assert result.usage.prompt_tokens == 14
        (short,) = create(model="m", input=[5, 6, 7], encoding_format="float", dimensions=3).data
        np.testing.assert_allclose(short.embedding, expected[0, :3] / expected[0, :3].norm(), atol=1e-5)

        with pytest.raises(openai.BadRequestError, match="9 tokens, and the model was compiled for 8"):
            create(model="m", input="w5 " * 9)
        assert create(model="m", input="w5 " * 999, extra_body={"truncate": True}).usage.prompt_tokens == 8
        with pytest.raises(openai.BadRequestError, match="only 0 to 149"):
            create(model="m", input=[150])

        found = client.infer({"input_ids": ids_of(TEXTS[0]).int().numpy()})
        np.testing.assert_allclose(found["last_hidden_state"], states[0], atol=1e-5)
        assert found["pooler_output"].shape == (1, 8)  # as wide as the sequence, and not cut


def test_the_server_finds_what_compile_made_of_an_encoder_with_no_data(tmp_path, caplog):
    saved_bert(tmp_path)
    job = job_file(tmp_path, model={"hf": "model"}, strategy={"device": "emulator", "cache_path": "cache"})
    assert run_cli("compile", job).code == 0
    with caplog.at_level("INFO", "ipu_kit"), serving_job(job):
        assert "cache hit" in caplog.messages


@pytest.mark.parametrize("extra", [[], ["Dense"]])
def test_sentence_transformers_files_choose_the_pooling(tmp_path, extra):
    model, folder = saved_bert(tmp_path), tmp_path / "model"
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": "1"} for kind in ["Pooling", *extra]]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1").mkdir()
    (folder / "1" / "config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    with serving_job(job_file(tmp_path, model={"hf": "model"})) as client:
        status, body = client.call("/v1/embeddings", {"input": TEXTS[0]})
    assert status == (400 if extra else 200)
    if not extra:
        first = model(ids_of(TEXTS[0])).last_hidden_state[0, 0]
        np.testing.assert_allclose(body["data"][0]["embedding"], first / first.norm(), atol=1e-5)


def test_a_fine_tuned_classifier_takes_text_from_its_run_and_from_its_export(tmp_path):
    saved_bert(tmp_path)
    (tmp_path / "train.csv").write_text("text,mood\n" + "w5 w6,glad\nw9,sad\n" * 2)
    data = {"train": "train.csv", "text": "text", "label": "mood", "max_length": 8}
    job = job_file(tmp_path, model={"hf": "model"}, data=data, optimizer={"name": "sgd", "lr": 0.1})
    assert run_cli("train", job).code == 0
    assert run_cli("export", job, "--format", "hf", "-o", tmp_path / "tuned").code == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned")
    logits = torch.cat([model(ids_of(text)).logits.detach() for text in TEXTS])

    def check(path):
        with serving_job(path) as client:
            text = {"text": np.array(TEXTS, object)}
            np.testing.assert_allclose(client.infer(text)["logits"], logits, atol=1e-5)
            best = client.infer(text, outputs=[triton.InferRequestedOutput("logits", class_count=1)])[
                "logits"
            ]
        assert [each.split(b":")[2] for each in best[:, 0]] == [
            [b"glad", b"sad"][i] for i in logits.argmax(1)
        ]

    check(job)
    (tmp_path / "train.csv").unlink()
    check(job)
    check(job_file(tmp_path, model={"hf": "tuned"}, train={"output_dir": "none"}))


@contextmanager
def server_process(*words):
    command = [*COMMAND, "serve", *map(str, words), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("serving "))
            yield process, Client(int(re.search(r"http://127\.0\.0\.1:(\d+)", line)[1]), "job")
        finally:
            process.kill()


def test_the_command_serves_the_trained_weights_and_drains_on_sigterm(tmp_path):
    job, x = write_job(tmp_path), rows(3)["x"]
    assert run_cli("train", job).code == 0
    with server_process(job, "--batch-wait-ms", 1000) as (process, client):
        (name,) = (each["name"] for each in client.call("/v2/models/job")[1]["inputs"])
        connection = client.send(client.infer_path, tensors(**{name: x}))
        client.await_pending(1)
        process.send_signal(signal.SIGTERM)
        (output,) = answer(connection)[1]["outputs"]
        report = json.loads(process.stdout.read())
        assert process.wait() == 0 and report["signal"] == "SIGTERM"
    w = {name: value.numpy() for name, value in read_checkpoint(report["checkpoint"]).weights.items()}
    expected = np.tanh(x @ w["0.weight"].T + w["0.bias"]) @ w["3.weight"].T + w["3.bias"]
    np.testing.assert_allclose(output["data"], expected.ravel(), atol=1e-5)


def test_a_device_fault_exits_with_75(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("the link is down")

    monkeypatch.setattr("ipu_kit.emulator.InferenceSession.run", fail)
    outcome = run_cli("serve", write_job(tmp_path), "--port", 0)
    assert outcome.code == 75 and "the link is down" in outcome.err


def test_an_empty_key_in_the_environment_does_not_open_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_KIT_API_KEY", "")
    outcome = run_cli("serve", write_job(tmp_path), "--port", 0)
    assert outcome.code == 2 and "not empty" in outcome.err


@pytest.mark.parametrize(("flags", "mode"), [([], "inference"), (["--train"], "training")])
def test_bench_says_that_its_figures_are_the_emulators(tmp_path, flags, mode):
    job = write_job(tmp_path)
    assert run_cli("bench", job, "--seconds", 0, *flags).out.startswith("These figures are the emulator's")
    result = run_cli("bench", job, "--seconds", 0, "--json", *flags).json
    assert (result["emulated"], result["mode"], result["rows"], result["runs"]) == (True, mode, 8, 3)
    latency = result["latency_ms"]
    assert 0 < latency["p50"] <= latency["p99"] and result["samples_per_second"] > 0
    assert not (tmp_path / "run").exists()


def test_bench_counts_a_generators_tokens(tmp_path):
    job = job_file(tmp_path, model={"bundle": str(GENERATOR)})
    outcome = run_cli("bench", job, "--seconds", 0, "--new-tokens", 3)
    assert "3 runs of 2 rows of 12 prompt tokens and 3 new ones" in outcome.out
    assert "tokens a second" in outcome.out and "Time to the first token" in outcome.out
