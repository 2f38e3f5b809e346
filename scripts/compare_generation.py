"""Compares a generator's tokens with transformers' own, for pretrained models or for many architectures.

    python scripts/compare_generation.py pretrained [NAME ...]
    python scripts/compare_generation.py random [MODEL_TYPE ...]

Each runs three padded prompts through two rows on two emulated IPUs, greedily and then with two beams.
"""

import sys
import warnings
from pathlib import Path

import torch
import transformers

import ipu_kit as ik

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.language_models import MODELS, SEQ2SEQ, SIZES, language_model, prompts

PRETRAINED = {
    "distilbert/distilgpt2": "CausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "google/flan-t5-small": "Seq2SeqLM",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}
TEXTS = [
    "Translate to German: The weather is fine today, and we are going to walk along the river until it gets dark.",
    "Once",
    "Question: What is the capital of France? Answer:",
]
GPT, T5 = MODELS["gpt2"][0], MODELS["t5"][0]
PLAIN = {name: size for name, size in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
EXPERTS = {
    **SIZES,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
WINDOWED, WIDE = {**SIZES, "sliding_window": 4}, {**PLAIN, "hidden_size": 64, "num_key_value_heads": 4}
RANDOM = {
    **{kind: sizes for kind, (sizes, _) in MODELS.items()},
    **dict.fromkeys(["cohere", "gemma", "glm4", "granite", "helium", "olmo2", "qwen2", "smollm3"], SIZES),
    **dict.fromkeys(["gemma2", "mistral", "olmo3", "starcoder2"], WINDOWED),
    **dict.fromkeys(["biogpt", "gpt_neox", "persimmon", "phi", "stablelm"], WIDE),
    **dict.fromkeys(["gpt_oss", "granitemoe", "olmoe", "qwen2_moe", "qwen3_moe"], EXPERTS),
    **dict.fromkeys(["blenderbot", "m2m_100", "mbart", "mvp", "pegasus", "plbart"], SEQ2SEQ),
    **dict.fromkeys(["mt5", "umt5", "longt5"], T5),
    "bloom": {"vocab_size": 150, "hidden_size": 16, "n_head": 2},
    "codegen": {**GPT, "n_head": 4, "rotary_dim": 2},
    "deepseek_v3": {
        **PLAIN, "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2,
        "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4,
    },
    "falcon": PLAIN,
    "falcon_h1": {**SIZES, "mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4},
    "gpt_bigcode": GPT,
    "gpt_neo": {**PLAIN, "attention_types": [[["global", "local"], 1]], "num_layers": 2, "num_heads": 2},
    "gptj": {**GPT, "rotary_dim": 4},
    "jamba": {**EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {**SIZES, "layer_types": ["conv", "full_attention"]},
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 24, "attention_chunk_size": 4},
    "phi3": {**SIZES, "max_position_embeddings": 512, "original_max_position_embeddings": 128, "rope_parameters": {
        "rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0], "rope_theta": 1e4}},
    "mamba": {"vocab_size": 150, "hidden_size": 16, "num_hidden_layers": 2},
    "mamba2": {"vocab_size": 150, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 8,
               "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "marian": {**SEQ2SEQ, "decoder_vocab_size": 150},
    "mpt": {"vocab_size": 150, "d_model": 16, "n_heads": 2, "n_layers": 2},
    "opt": {**PLAIN, "ffn_dim": 24, "word_embed_proj_dim": 16},
    "qwen3_next": {
        **EXPERTS, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4,
        "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "shared_expert_intermediate_size": 8,
    },
    "xglm": {"vocab_size": 150, "d_model": 16, "ffn_dim": 24, "num_layers": 2, "attention_heads": 2},
}  # fmt: skip


def pretrained(name):
    model = getattr(transformers, f"AutoModelFor{PRETRAINED[name]}").from_pretrained(
        name, dtype=torch.float32
    )
    if model.main_input_name != "input_ids":
        # Tones stand in for speech.
        clips = [torch.sin(torch.arange(16000.0 * n) * 0.05 * n**2).numpy() for n in (1, 2, 3)]
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return model, dict(extractor(clips, sampling_rate=16000, return_tensors="pt")), 24
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, dict(tokenizer(TEXTS, padding=True, return_tensors="pt")), 24


def random(kind):
    model = language_model(kind, RANDOM[kind])
    return model, prompts(model), 10


def verdicts(model, inputs, count):
    strategy = ik.IpuStrategy(
        device="emulator", auto_split=True, num_ipus=2, compilation_progress_logger=lambda *_: None
    )
    with strategy.build_generator(model, batch_size=2, max_length=64) as generator:
        for beams in (1, 2):
            found, expected = (
                each.generate(**inputs, max_new_tokens=count, num_beams=beams) for each in (generator, model)
            )
            yield "same" if found.tolist() == expected.tolist() else "DIFFERENT"


def main(source, *names):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("error", ik.IpuKitWarning)
    load, known = {"pretrained": (pretrained, PRETRAINED), "random": (random, RANDOM)}[source]
    failures = 0
    for name in names or known:
        try:
            result = " ".join(verdicts(*load(name)))
        except Exception as error:
            result = f"{type(error).__name__}: {str(error)[:400]}"
        failures += result != "same same"
        print(f"{name:<40}{result}", flush=True)
    print(f"{len(names or known) - failures} of {len(names or known)} agree, greedily and with beams")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
