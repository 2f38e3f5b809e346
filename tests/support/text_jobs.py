"""Tiny transformers models with a tokenizer, saved as folders, and jobs that train them on a table."""

import csv
import random

import pytest
import torch

from ipu_kit.config.yaml import dump_yaml

WORDS = ["good", "bad", "fine", "poor", *(f"w{number}" for number in range(30))]
SPECIAL = ["<cls>", "<pad>", "<sep>", "<unk>"]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
_ENCODER = {**_SIZES, "intermediate_size": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
FAMILIES = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "distilbert": {
        **_SIZES,
        "hidden_dim": 16,
        "dropout": 0,
        "attention_dropout": 0,
        "seq_classif_dropout": 0,
    },
    "gpt2": {**_SIZES, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {**_SIZES, "intermediate_size": 16},
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 1,
    },
}


def save_model(folder, family, head="AutoModel"):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    if "bert" in family:
        core.post_processor = processors.TemplateProcessing(
            "<cls> $A <sep>", "<cls> $A <sep> $B:1 <sep>:1", [("<cls>", 0), ("<sep>", 2)]
        )
        names += ["token_type_ids"] * (family == "bert")
    tokens = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<sep>", "model_input_names": names}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens).save_pretrained(folder)
    ids = {"vocab_size": len(vocabulary), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], **ids, max_position_embeddings=66)
    torch.manual_seed(0)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    return str(folder)


def reviews(count, seed=0, longest=12):
    """The first word says the label."""
    chance = random.Random(seed)
    firsts = [chance.randrange(4) for _ in range(count)]
    return [
        (
            " ".join([WORDS[first], *chance.choices(WORDS[4:], k=chance.randrange(longest))]),
            ["yes", "no"][first % 2],
        )
        for first in firsts
    ]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_text_job(folder, model, data=None, **train):
    write_csv(folder / "train.csv", ["review", "liked"], reviews(34))
    write_csv(folder / "eval.csv", ["review", "liked"], reviews(11, seed=1))
    job = {
        "model": model,
        "data": {"train": "train.csv", "eval": "eval.csv", "text": "review", **(data or {})},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "strategy": {"micro_batch_size": 2, "accumulation_factor": 2, "device": "emulator"},
        "train": {"output_dir": "run", **train},
    }
    (folder / "job.yaml").write_text(dump_yaml(job))
    return folder / "job.yaml"
