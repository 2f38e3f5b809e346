#!/usr/bin/env python3
"""Run five pretrained models in fp16 on the emulator, as they are and with what `check --verify` advises.

Prints each result's cosine to fp32 in eager PyTorch or onnxruntime. Needs transformers and onnxruntime, and
downloads 1.2 GB from Hugging Face.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

import ipu_kit as ik

TEXTS = ["Translate to German: the house by the river has stood empty since the winter.", "Name a colour."]
LEAST_COSINE = 0.99


@dataclass
class Case:
    model: Any
    inputs: dict[str, torch.Tensor]
    output: str = "logits"
    counted: Any = Ellipsis  # the positions that are not padding

    def in_fp32(self) -> torch.Tensor:
        if isinstance(self.model, torch.nn.Module):
            with torch.no_grad():
                return self.model(**self.inputs)[self.output]
        import onnxruntime

        feed = {name: tensor.numpy() for name, tensor in self.inputs.items()}
        return torch.from_numpy(onnxruntime.InferenceSession(self.model).run([self.output], feed)[0])


def load(kind: Any, name: str) -> torch.nn.Module:
    model = kind.from_pretrained(name).float().eval()
    model.config.use_cache = False
    return model


def tokens(name: str, **options: Any) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def flan_t5(name: str) -> Case:
    model, inputs = load(transformers.AutoModelForSeq2SeqLM, name), tokens(name)
    answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return Case(model, {**inputs, "decoder_input_ids": answer})


def gpt2(name: str) -> Case:
    inputs = tokens(name, padding_side="left")
    return Case(
        load(transformers.AutoModelForCausalLM, name), inputs, counted=inputs["attention_mask"].bool()
    )


def whisper(name: str) -> Case:
    seconds = np.arange(5 * 16_000) / 16_000
    sound = 0.3 * np.sin(2 * np.pi * 200 * seconds * (1 + seconds))
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000)
    inputs = {
        "input_features": torch.tensor(np.array(features["input_features"])),
        "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]),
    }
    return Case(load(transformers.AutoModelForSpeechSeq2Seq, name), inputs)


def vit(name: str) -> Case:
    image = torch.nn.functional.interpolate(2 * torch.rand(1, 3, 14, 14) - 1, 224, mode="bilinear")
    return Case(load(transformers.AutoModelForImageClassification, name), {"pixel_values": image})


def quantised_minilm(name: str) -> Case:
    from huggingface_hub import hf_hub_download

    inputs = tokens(name)
    inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
    return Case(hf_hub_download(name, "onnx/model_quantized.onnx"), inputs, "last_hidden_state")


CASES = {
    "google/flan-t5-small": flan_t5,
    "distilbert/distilgpt2": gpt2,
    "openai/whisper-tiny": whisper,
    "google/vit-base-patch16-224": vit,
    "Xenova/all-MiniLM-L6-v2": quantised_minilm,
}


def cosine(case: Case, strategy: ik.IpuStrategy, expected: torch.Tensor) -> float:
    """The lowest of any position. NaN if any result is not finite, padding included."""
    with strategy.build(case.model, case.inputs, outputs=[case.output]) as session:
        result = session.run(**case.inputs)[case.output]
    cosines = torch.cosine_similarity(result.double(), expected.double(), -1)
    return cosines[case.counted].min().item() if result.isfinite().all() else float("nan")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=CASES, help="only this model; repeatable")
    strategy = ik.IpuStrategy(
        device="emulator", enable_fp16=True, compilation_progress_logger=lambda *_: None
    )
    passed = True
    for name in parser.parse_args().model or CASES:
        torch.manual_seed(0)
        case = CASES[name](name)
        expected, start = case.in_fp32(), time.process_time()
        problems = strategy.check(case.model, case.inputs, outputs=[case.output], verify=True)
        print(f"{name}: {len(problems)} problems after {time.process_time() - start:.0f} s of CPU time")
        print(*(f"- {problem}\n" for problem in problems), sep="", end="")
        print(f"  as it is: {(reached := cosine(case, strategy, expected)):.5f}", flush=True)
        if block := re.search(r"`scopes: ([^`]+)`", problems[0].fix if problems else ""):
            reached = cosine(case, strategy.copy(scopes=json.loads(block[1])), expected)
            print(f"  with the block: {reached:.5f}", flush=True)
        passed &= reached >= LEAST_COSINE
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
