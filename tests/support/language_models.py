"""Tiny random transformers models that generate, and padded prompts for them."""

import pytest
import torch

SIZES = {
    "vocab_size": 150,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
SEQ2SEQ = {
    "vocab_size": 150,
    "d_model": 16,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "decoder_start_token_id": 2,
}
# Each with the scope at which it is cut.
MODELS = {
    "gpt2": ({"vocab_size": 150, "n_embd": 16, "n_layer": 2, "n_head": 2}, "transformer.h.1"),
    "llama": (SIZES, "model.layers.1"),
    "qwen3": (SIZES, "model.layers.1"),
    "gemma3_text": (
        {**SIZES, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "model.layers.1",
    ),
    "mixtral": ({**SIZES, "num_local_experts": 4}, "model.layers.1"),
    "t5": (
        {
            "vocab_size": 150,
            "d_model": 16,
            "d_kv": 4,
            "d_ff": 24,
            "num_layers": 2,
            "decoder_start_token_id": 0,
        },
        "decoder.block.1",
    ),
    "bart": (SEQ2SEQ, "model.decoder"),
}


def language_model(kind, sizes=None, oldest="5", **changes):
    """Its weights are large, so that the next token depends on every one before it."""
    transformers = pytest.importorskip("transformers", minversion=oldest)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **{**tokens, **(sizes or MODELS[kind][0]), **changes})
    is_speech = hasattr(config, "num_mel_bins")
    auto = "SpeechSeq2Seq" if is_speech else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.4)
    return model


def prompts(model, lengths=(11, 2, 6)):
    """Padded on the left for a decoder, and on the right for an encoder."""
    ids = torch.randint(3, 100, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def word_tokenizer():
    """Token 7 is the word `w7`. The first three are special."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 150))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(150))), "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{{bos_token}} {% for m in messages %}{{m.content}} w9 {% endfor %}{{'w8' * add_generation_prompt}}"
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
