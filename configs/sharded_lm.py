"""A tiny language model with a tied head and a SwiGLU block, and text for it to learn."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 101
PADDING = 0


class SwiGLU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 4 * width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class LanguageModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=PADDING)
        self.block = SwiGLU(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.embed.weight.data *= 0.1
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.norm(x + self.block(x)))


def text(rows=512, length=8):
    """Random tokens, each labelled with the one that a fixed rule puts after it."""
    tokens = torch.randint(1, VOCABULARY, (2, rows, length))
    return {split: (ids, ids * 7 % VOCABULARY) for split, ids in zip(("train", "eval"), tokens)}
