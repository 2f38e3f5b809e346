"""A mixture of experts as a plain loop over tokens, to check the real one against."""

import torch
from torch import nn


def make_experts(count, width=6):
    return [nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width)) for _ in range(count)]


def per_token_loop(gate, experts, x, top_k, capacity=None):
    """The output, the balancing loss and the number of drops."""
    tokens = x.reshape(-1, x.shape[-1])
    probabilities = gate(tokens).softmax(dim=1)
    taken, firsts, rows = [0] * len(experts), torch.zeros(len(experts)), []
    for token, odds in zip(tokens, probabilities):
        weights, picks = odds.topk(top_k)
        firsts[picks[0]] += 1
        row = torch.zeros_like(token)
        for weight, pick in zip(weights / weights.sum() if top_k == 2 else weights, picks.tolist()):
            taken[pick] += 1
            if capacity is None or taken[pick] <= capacity:
                row = row + weight * experts[pick](token[None])[0]
        rows.append(row)
    balance = len(experts) * (firsts / len(tokens) * probabilities.mean(dim=0)).sum()
    dropped = 0 if capacity is None else sum(max(0, count - capacity) for count in taken)
    return torch.stack(rows).reshape(x.shape), balance, dropped
