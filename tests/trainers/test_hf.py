"""Our Trainer against transformers' own."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support.small_models import emulated

import ipu_kit as ik

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from ipu_kit.hf import Trainer  # noqa: E402

# The loop of transformers 4.46 scales accumulated gradients wrongly for some models, and rounds its log.
OLD = transformers.__version__.startswith("4.")
WORDS = 30
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def classifier(labels=3, dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=WORDS, num_labels=labels, **SIZES, **rates)
    return transformers.BertForSequenceClassification(config)


def language_model():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, pad_token_id=0, **SIZES))


def translator():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def lora():
    return peft.get_peft_model(language_model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def texts(count, label):
    draw = np.random.default_rng(count)
    rows = [draw.integers(1, WORDS, draw.integers(3, 10)).tolist() for _ in range(count)]
    return [{"input_ids": row, "labels": label(row)} for row in rows]


def collate(rows):
    def padded(name, value):
        lists = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(lists, True, value) if lists[0].dim() else torch.stack(lists)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


def metrics(prediction):
    scores = prediction.predictions
    scores = scores[0] if isinstance(scores, tuple) else scores
    return {"score": float(scores.mean()), "labels": float(prediction.label_ids.mean())}


def trainer(model, label, folder, strategy=None, callbacks=(), **changes):
    options = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return (Trainer if strategy else transformers.Trainer)(
        model=model,
        args=transformers.TrainingArguments(**{**options, **changes}),
        train_dataset=texts(18, label),
        eval_dataset=texts(7, label),
        data_collator=collate,
        compute_metrics=metrics,
        callbacks=list(callbacks),
        **({"strategy": strategy} if strategy else {}),
    )


def history(trained):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_score", "eval_labels")
    return [line[name] for line in trained.state.log_history for name in names if name in line]


def a_class(row):
    return row[0] % 3


def ragged(row):
    return [-100] * (row[0] % 3) + row[row[0] % 3 :]


def pipeline(cut, last="", **options):
    return {
        "enable_pipelining": True,
        "scopes": {cut: {"ipu": 1}, **({last: {"ipu": 0}} if last else {})},
        **options,
    }


ACCUMULATING = {"gradient_accumulation_steps": 1 if OLD else 3}
CASES = {
    "classifier": (classifier, a_class, pipeline("**.layer.1", accumulation_factor=4), {}),
    "regression": (
        lambda: classifier(1),
        lambda row: row[0] / WORDS,
        {"replicated_graph_count": 2},
        ACCUMULATING,
    ),
    "smoothing": (classifier, a_class, {}, {"label_smoothing_factor": 0.1}),
    "causal": (
        language_model,
        ragged,
        pipeline("**.layers.1", micro_batch_size=1 if OLD else 2),
        ACCUMULATING,
    ),
    "seq2seq": (
        translator,
        lambda row: row[:0:-2],
        pipeline("decoder.block.0", "lm_head", micro_batch_size=1),
        {"per_device_train_batch_size": 5},
    ),
    "lora": (lora, ragged, pipeline("**.layers.1", **({"micro_batch_size": 1} if OLD else {})), ACCUMULATING),
}


@pytest.mark.parametrize("case", CASES)
def test_logs_weights_and_predictions_are_the_stock_trainers(case, tmp_path):
    make, label, options, arguments = CASES[case]
    torch.manual_seed(0)
    model = make()
    stock = trainer(copy.deepcopy(model), label, tmp_path, **arguments)
    stock.train()
    ours = trainer(model, label, tmp_path, emulated(**options), **arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ik.IpuKitWarning)
        ours.train()
        predicted, expected = (each.predict(texts(5, label)) for each in (ours, stock))
    np.testing.assert_allclose(history(ours), history(stock), atol=2e-4 if OLD else 1e-4, rtol=0)
    torch.testing.assert_close(predicted.predictions, expected.predictions, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(predicted.label_ids, expected.label_ids)


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
def test_flattened_texts_stay_apart(tmp_path):
    def losses(strategy):
        torch.manual_seed(0)
        trained = trainer(language_model(), list, tmp_path, strategy, num_train_epochs=1, eval_strategy="no")
        trained.model.config.use_cache = False
        trained.data_collator = transformers.DataCollatorWithFlattening()
        trained.train()
        return history(trained)

    np.testing.assert_allclose(losses(emulated()), losses(None), atol=2e-4 if OLD else 1e-4, rtol=0)


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 8:
            raise ZeroDivisionError


def test_a_killed_run_resumes_exactly_and_ends_with_its_best_weights(tmp_path):
    def start(folder, *callbacks):
        torch.manual_seed(0)
        every = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 3, "eval_steps": 3}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        return trainer(classifier(dropout=0.2), a_class, folder, emulated(), callbacks, **every, **best)

    whole = start(tmp_path / "whole")
    whole.train()
    with pytest.raises(ZeroDivisionError):
        start(tmp_path / "killed", Kill()).train()
    resumed = start(tmp_path / "killed")
    resumed.train(resume_from_checkpoint=True)
    np.testing.assert_allclose(history(resumed), history(whole), atol=1e-6)
    best = transformers.BertForSequenceClassification.from_pretrained(whole.state.best_model_checkpoint)
    torch.testing.assert_close(whole.model.state_dict(), best.state_dict())
    assert whole.evaluate()["eval_loss"] == pytest.approx(whole.state.best_metric)


@pytest.mark.parametrize(
    ("options", "arguments", "text"),
    [
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size=True cannot be honoured"),
        ({"accumulation_factor": 3}, {}, "can be 4 x 1, 2 x 2, 1 x 4"),
        ({"max_grad_norm": 2.0}, {}, "the trainer clips at 1"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(options, arguments, text, tmp_path):
    with pytest.raises(ik.ConfigError, match=text):
        trainer(classifier(), a_class, tmp_path, emulated(**options), **arguments).train()
