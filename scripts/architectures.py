"""Builds tiny random models of many transformers architectures for training, each in three set-ups.

`fp32` is on one IPU, and its loss and gradients are compared with eager PyTorch's. `pipeline` and `layers` are in fp16
over two IPUs, with Pipeline recomputation and with `recompute` on each layer; they must take a step with a finite
loss. With --dump, what PopART would be given for each is left in DIR/ARCHITECTURE/SET-UP.

    python scripts/architectures.py [--dump DIR] [--setups fp32 ...] [ARCHITECTURE ...]
"""

from __future__ import annotations

import argparse
import copy
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import ipu_kit as ik

ROWS, LENGTH, WORDS, ACCUMULATION = 2, 8, 48, 9
SETUPS = ("fp32", "pipeline", "layers")

# By the suffix of their Auto class.
TASKS = {
    "MaskedLM": """bert roberta distilbert electra deberta-v2 mpnet modernbert roformer convbert megatron-bert
        xlm-roberta-xl""",
    "CausalLM": """gpt2 gpt_neo gpt_neox gptj gpt_bigcode opt bloom falcon mpt codegen llama mistral qwen2 qwen3 gemma
        gemma2 gemma3_text phi phi3 olmo2 cohere starcoder2 stablelm
        mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss llama4_text deepseek_v3 glm4_moe
        mamba mamba2 falcon_mamba jamba bamba lfm2 rwkv""",
    "Seq2SeqLM": "t5 mt5 umt5 longt5 bart mbart marian pegasus m2m_100 blenderbot",
    "SpeechSeq2Seq": "whisper speech_to_text",
    "AudioClassification": "wav2vec2 hubert wavlm data2vec-audio wav2vec2-conformer audio-spectrogram-transformer",
    "ImageClassification": """vit ijepa beit dinov2 swin resnet regnet convnext convnextv2 mobilenet_v1 mobilenet_v2
        poolformer segformer""",
}
ARCHITECTURES = {name: task for task, names in TASKS.items() for name in names.split()}

# A configuration takes those of these fields that it has.
SMALL = {
    field: value
    for value, fields in [
        (WORDS, "vocab_size decoder_vocab_size"),
        (
            16,
            "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim lru_width attention_hidden_size",
        ),
        (
            16,
            "max_position_embeddings n_positions max_target_positions max_seq_len context_length image_size",
        ),
        (16, "classifier_proj_size output_hidden_size moe_intermediate_size shared_expert_intermediate_size"),
        (
            32,
            "intermediate_size hidden_dim d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp",
        ),
        (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"),
        (2, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok eos_token_id num_conv_pos_embedding_groups"),
        (8, "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim num_mel_bins"),
        (4, "num_experts num_local_experts n_routed_experts qk_rope_head_dim qk_nope_head_dim rotary_dim"),
        (
            4,
            "sliding_window state_size mamba_d_state chunk_size mamba_chunk_size num_conv_pos_embeddings patch_size",
        ),
        (1, "bos_token_id decoder_start_token_id n_group topk_group n_groups first_k_dense_replace"),
        (0, "pad_token_id"),
        (0.0, "layerdrop encoder_layerdrop decoder_layerdrop mask_time_prob"),
        (False, "use_cache"),
    ]
    for field in fields.split()
}
WAVEFORM = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 3]}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SPECIAL: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "codegen": {"n_head": 4},
    "deepseek_v3": {"head_dim": 4},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 8, "attn_layer_indices": [1]},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 8},
    "longt5": {"local_radius": 3},
    "whisper": {"max_source_positions": 6},
    "speech_to_text": {"input_feat_per_channel": 8, "conv_channels": 8, "max_source_positions": 16},
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "wav2vec2-conformer"), WAVEFORM),
    "data2vec-audio": {**WAVEFORM, "num_conv_pos_embeddings": 1, "conv_pos_kernel_size": 3},
    "audio-spectrogram-transformer": {"max_length": 12, "frequency_stride": 4, "time_stride": 4},
    "swin": {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "resnet": STAGES,
    "regnet": {**STAGES, "groups_width": 4},
    **{key: {**STAGES, "num_stages": 2} for key in ("convnext", "convnextv2")},
    **{key: {"depth_multiplier": 0.05, "output_stride": 8} for key in ("mobilenet_v1", "mobilenet_v2")},
    "poolformer": {**STAGES, "num_encoder_blocks": 2},
    "segformer": {**STAGES, "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
}


def make_model(name: str) -> nn.Module:
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    fields = {field: value for field, value in SMALL.items() if field in defaults}
    config = transformers.AutoConfig.for_model(name, **{**fields, **SPECIAL.get(name, {})})
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{ARCHITECTURES[name]}").from_config(config)
    with torch.no_grad():  # A layer that starts at zero would hide every gradient before it.
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return model.train()


def make_batch(name: str, rows: int) -> dict[str, torch.Tensor]:
    task, classes = ARCHITECTURES[name], torch.randint(2, (rows,))
    words, labels = torch.randint(3, WORDS, (2, rows, LENGTH))
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(rows, 3, 16, 16), "labels": classes}
    if task == "AudioClassification":
        shape = (12, 8) if name == "audio-spectrogram-transformer" else (64,)
        return {"input_values": torch.randn(rows, *shape), "labels": classes}
    if task == "SpeechSeq2Seq":
        return {
            "input_features": torch.randn(rows, *((8, 12) if name == "whisper" else (12, 8))),
            "labels": labels,
        }
    mask = (torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (rows, 1))).long()
    return {"input_ids": words * mask, "attention_mask": mask, "labels": labels}


def without_dropout(model: nn.Module) -> nn.Module:
    for owner in [*model.modules(), model.config]:
        for field, value in list(vars(owner).items()):
            if isinstance(value, float) and ("drop" in field or field == "p"):
                setattr(owner, field, 0.0)
    return model


def pipeline_scopes(
    model: nn.Module, batch: dict[str, torch.Tensor], recompute: bool
) -> dict[str, dict[str, Any]]:
    """Each stack of layers starts on IPU 0 and ends on IPU 1. A tied weight goes back to where it was first read."""
    called: list[tuple[str, nn.Module]] = []
    hooks = [
        module.register_forward_pre_hook(lambda module, _, path=path: called.append((path, module)))
        for path, module in model.named_modules()
    ]
    with torch.no_grad():
        model(**batch)
    for hook in hooks:
        hook.remove()
    calls = Counter(path for path, _ in called)
    stacks: dict[str, list[str]] = {}
    for path, module in called:
        stack, _, index = path.rpartition(".")
        is_outermost = not any(part.isdigit() for part in stack.split("."))
        if index.isdigit() and is_outermost and calls[path] == 1 and list(module.parameters()):
            stacks.setdefault(stack, []).append(path)
    # The convolutions before an audio encoder are no layers of it.
    layers = [
        stack
        for name, stack in stacks.items()
        if len(stack) > 1 and not re.search("feature_extractor|conv_layers", name)
    ]
    scopes: dict[str, dict[str, Any]] = {
        path: {"recompute": True} if recompute else {} for stack in layers for path in stack
    }
    cuts = {path: ipu for stack in layers for ipu, path in enumerate((stack[0], stack[-1]))}
    ipu, homes = 0, {}
    for path, module in called:
        tied = [homes[weight] for weight in module.parameters(recurse=False) if weight in homes]
        wanted = cuts.get(path, tied[0] if tied else ipu)
        if wanted != ipu:
            ipu = scopes.setdefault(path, {})["ipu"] = wanted
        homes.update(dict.fromkeys(module.parameters(recurse=False), ipu))
    return {path: settings for path, settings in scopes.items() if settings}


def compare_with_eager(name: str, strategy: ik.IpuStrategy) -> str:
    model = without_dropout(make_model(name))
    torch.manual_seed(1)  # An activation within rounding of a ReLU's corner would flip a gradient.
    reference, example, batch = copy.deepcopy(model), make_batch(name, ROWS), make_batch(name, ROWS)
    expected = reference(**batch).loss
    expected.backward()
    # After one step the momentum buffer is the gradient.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    with strategy.build(model, example, optimizer=optimizer) as session:
        torch.testing.assert_close(
            session.run(**batch)["loss"].mean(), expected.detach(), atol=1e-4, rtol=1e-4
        )
        session.sync()
    gradients = {
        path: weight.grad for path, weight in reference.named_parameters() if weight.grad is not None
    }
    largest, worst = max(float(gradient.abs().max()) for gradient in gradients.values()), 0.0
    for path, gradient in gradients.items():
        found = optimizer.state[model.get_parameter(path)].get("momentum_buffer", torch.zeros(()))
        # A gradient that is zero in theory, such as a key bias's, is rounding noise on both sides.
        error = float((found - gradient).abs().max()) / max(float(gradient.abs().max()), 1e-2 * largest)
        if not error < 1e-3:
            raise AssertionError(f"The gradient of {path} differs by {error:.1e} of its largest element.")
        worst = max(worst, error)
    return f"gradients within {worst:.0e}"


def step_pipeline(name: str, strategy: ik.IpuStrategy, by_layer: bool) -> str:
    model, example = make_model(name), make_batch(name, ROWS)
    strategy = strategy.copy(
        enable_fp16=True,
        enable_pipelining=True,
        accumulation_factor=ACCUMULATION,
        auto_recomputation=None if by_layer else "Pipeline",
        scopes=pipeline_scopes(model, example, by_layer),
    )
    with strategy.build(model, example, optimizer=ik.Optimizer("adamw", lr=1e-4)) as session:
        loss = session.run(**make_batch(name, ROWS * ACCUMULATION))["loss"].mean()
    if not loss.isfinite():
        raise AssertionError(f"The loss is {loss}.")
    return f"loss {loss:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="model types; all by default")
    parser.add_argument("--dump", type=Path, metavar="DIR")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(ARCHITECTURES)):
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    names, failed = arguments.names or list(ARCHITECTURES), set()
    for name in names:
        for setup in arguments.setups:
            strategy = ik.IpuStrategy(
                device="emulator",
                micro_batch_size=ROWS,
                dump_dir=arguments.dump and str(arguments.dump / name / setup),
                compilation_progress_logger=lambda done, total: None,
            )
            try:
                if setup == "fp32":
                    result = compare_with_eager(name, strategy)
                else:
                    result = step_pipeline(name, strategy, by_layer=setup == "layers")
            except Exception as error:  # One architecture's failure should not hide the others'.
                failed.add(name)
                result = f"FAILED {type(error).__name__}: {' '.join(str(error).split())[:400]}"
            print(f"{name:<30} {setup:<9} {result}", flush=True)
    print(f"{len(names) - len(failed)} of {len(names)} architectures pass.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
