"""Jobs on texts, against transformers run eagerly on one text at a time."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import read_log, run_cli
from support.text_jobs import reviews, save_model, write_csv, write_text_job

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job import infer, load_job, train
from ipu_kit.job.data.splits import Rows
from ipu_kit.job.data.text import pack
from ipu_kit.job.packing import packed_view
from ipu_kit.job.workload import Workload

transformers = pytest.importorskip("transformers")
LABEL = {"label": "liked"}


def test_a_csv_file_becomes_a_folder_for_pipeline(tmp_path):
    pytest.importorskip("peft")
    model = {"hf": save_model(tmp_path / "bert", "bert"), "lora": {"r": 2}}
    path = write_text_job(tmp_path, model, LABEL, epochs=2, best="f1")
    report = train(load_job(path))
    assert report["data"]["train"]["left_over"] == 2
    assert len(list((tmp_path / "run" / "frozen").iterdir())) == 1

    (tmp_path / "train.csv").unlink()  # The checkpoint knows the classes.
    texts = [text for text, _ in reviews(5, seed=2)]
    write_csv(tmp_path / "new.csv", ["Review"], zip(texts))
    result = infer(load_job(path, purpose="infer"), rows=tmp_path / "new.csv")
    assert (result["labels"], result["checkpoint"]) == (["no", "yes"], report["best"]["checkpoint"])
    scores = torch.from_numpy(np.load(result["output"])["logits"]).softmax(1)

    words = ["export", path, "-o", tmp_path / "out", "--format", "hf"]
    assert run_cli(*words).code == 0
    answers = transformers.pipeline("text-classification", str(tmp_path / "out"))(texts)
    assert [answer["label"] for answer in answers] == [result["labels"][row] for row in scores.argmax(1)]
    assert [answer["score"] for answer in answers] == pytest.approx(scores.amax(1).tolist(), abs=1e-5)
    assert "--overwrite" in run_cli(*words).err
    assert run_cli(*words, "--overwrite").code == 0


def test_pairs_are_cut_and_padded_as_the_tokenizer_would(tmp_path):
    folder = save_model(tmp_path / "bert", "bert")
    path = write_text_job(tmp_path, {"hf": folder}, {"text": ["a", "b"], "max_length": 12})
    first, second = ([text for text, _ in reviews(6, seed)] for seed in (3, 4))
    write_csv(
        tmp_path / "train.csv", ["b", "label", "a"], [*zip(second, [0, 1, 2] * 2, first), ["good", "", "bad"]]
    )
    workload = Workload(load_job(path))
    split = workload.data.get("train")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer(first, second, padding="max_length", truncation=True, max_length=12)
    assert {name: array.tolist() for name, array in split.example(6).items()} == {
        **expected,
        "labels": [0, 1, 2] * 2,
    }
    assert workload.model.config.num_labels == 3
    assert split.summary["cut"] == sum(len(ids) > 12 for ids in tokenizer(first, second)["input_ids"]) > 0
    assert split.summary["left_out"] == 1
    assert split.summary["padding"] == pytest.approx(1 - np.mean(expected["attention_mask"]), abs=1e-4)
    assert "Did you mean 'f1'" in run_cli("check", path, "data.eval=train.csv", "train.best=F1", "--json").out
    with pytest.raises(ConfigError, match="has 66 positions"):
        Workload(load_job(path, ["data.max_length=67"])).training()


def losses_alone(model, split):
    """Each text's summed loss and its number of targets, in the order of the packed rows."""
    for member in split.members:
        positions = np.arange(split.texts.ids.lengths[member])
        ids = torch.from_numpy(split.texts.ids.at(member, positions, positions >= 0, 0))[None]
        labels = split.texts.labels(np.array([member]))
        count = 1 if labels is not None else len(positions) - 1
        yield (
            model(input_ids=ids, labels=ids if labels is None else torch.from_numpy(labels)).loss * count,
            count,
        )


@pytest.mark.parametrize(
    ("family", "labelled"),
    [
        ("bert", True),
        ("roberta", True),
        ("distilbert", True),
        ("gpt2", True),
        ("gpt2", False),
        ("llama", False),
    ],
)
def test_packed_texts_have_the_losses_and_the_update_of_single_ones(tmp_path, family, labelled):
    folder = save_model(tmp_path / "model", family, "AutoModel" if labelled else "AutoModelForCausalLM")
    path = write_text_job(
        tmp_path, {"hf": folder}, {**(LABEL if labelled else {}), "pack": True, "max_length": 32}
    )
    workload = Workload(load_job(path, ["optimizer={name: sgd, lr: 1}"]))
    build, model = workload.training(), workload.model
    batch = build.split.take(Rows.between(0, 4))
    texts = int(batch["segment_ids"].max(1).sum())
    sums, counts = zip(*list(losses_alone(model, build.split))[:texts])
    (sum(sums) / sum(counts)).backward()
    with build.strategy.build(**build.arguments, outputs=["loss", "logits"]) as session:
        logits = torch.from_numpy(session.run(**batch)["logits"])
        weights = session.state_dict()

    labels, segments = torch.from_numpy(batch["labels"]), torch.from_numpy(batch["segment_ids"])
    if labelled:
        found = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")[
            labels >= 0
        ]
    else:
        terms = torch.nn.functional.cross_entropy(
            logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
        )
        found = torch.stack(
            [row[ids[1:] == n].sum() for row, ids in zip(terms, segments) for n in range(1, ids.max() + 1)]
        )
    torch.testing.assert_close(
        found / torch.tensor(counts), torch.stack(sums).detach() / torch.tensor(counts), atol=1e-4, rtol=0
    )
    for name, weight in model.named_parameters():
        expected = weight if weight.grad is None else weight - weight.grad
        torch.testing.assert_close(weights[name], expected.detach(), atol=1e-4, rtol=0, msg=name)


def test_a_model_that_mixes_tokens_in_another_way_is_not_packed():
    config = transformers.ConvBertConfig(
        vocab_size=50,
        hidden_size=16,
        embedding_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        initializer_range=0.5,
    )
    with pytest.raises(ModelError, match="cannot keep the texts apart"):
        packed_view(transformers.ConvBertForSequenceClassification(config), 4)


@pytest.mark.parametrize("spread", [0.8, 0.2])
def test_packing_takes_each_text_once_and_leaves_little_padding(spread):
    lengths = np.random.RandomState(0).lognormal(3.3, spread, 2000).clip(1, 128).astype(np.intc)
    members, starts = pack(lengths, 128, seed=0)
    filled = np.add.reduceat(lengths[members], starts[:-1])
    assert sorted(members) == list(range(2000))
    assert filled.max() <= 128 and filled.mean() > 0.98 * 128


def test_perplexity_is_over_all_tokens_and_lora_starts_from_a_plain_run(tmp_path):
    pytest.importorskip("peft")
    folder = save_model(tmp_path / "gpt2", "gpt2", "AutoModelForCausalLM")
    path = write_text_job(
        tmp_path, {"hf": folder}, {"pack": True, "max_length": 24}, steps=1, metrics=["perplexity"]
    )
    first = train(load_job(path))
    again = [
        "model.lora.r=2",
        f"train.init_from={tmp_path / 'run'}",
        f"train.output_dir={tmp_path / 'second'}",
    ]
    second = train(load_job(path, again))
    assert read_log(tmp_path / "second" / "metrics.jsonl")[0]["loss"] < first["loss"]
    assert run_cli("generate", path, *again, "--prompt", "good", "--max-new-tokens", "2").code == 0
    meta = json.loads(Path(second["checkpoint"], "meta.json").read_text())
    assert all(".lora_" in name for name in meta["optimizer_parameters"])

    assert run_cli("export", path, *again, "-o", tmp_path / "out", "--format", "hf").code == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = tokenizer([f"{text} <sep>" for text, _ in reviews(11, seed=1)], padding=True, return_tensors="pt")
    loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
    assert second["eval"]["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)


def test_an_encoder_decoder_learns_the_label_column_as_text(tmp_path):
    folder = save_model(tmp_path / "t5", "t5", "AutoModelForSeq2SeqLM")
    path = write_text_job(tmp_path, {"hf": folder, "class": "AutoModelForSeq2SeqLM"}, LABEL)
    sources, targets = ["good w1 w2", "bad", "w3 w4"], ["fine", "poor w7 w8", "w9 w9"]
    write_csv(tmp_path / "eval.csv", ["review", "liked"], zip(sources, targets))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(**batch).loss.item()
    assert infer(load_job(path))["eval"]["loss"] == pytest.approx(expected, abs=1e-5)
