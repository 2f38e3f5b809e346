"""Seeded random pairs of model and strategy, of the kinds that PopART's whole-graph rules tell apart.

`python tests/support/random_builds.py DIR FIRST LAST` builds those seeds and leaves a dump of each in DIR/SEED.
"""

import itertools
import random
import sys
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

import ipu_kit as ik

ROWS, LENGTH, WIDTH, WORDS = 2, 4, 8, 16
OPTIMIZERS = ["sgd", "momentum", "nesterov", "adam", "adamw", "adamax", "lamb"]
UNCLIPPED_OPTIMIZERS = ["adagrad", "adadelta", "rmsprop"]


def _attention(block, x, mask):
    scores = block.first(x) @ x.transpose(1, 2) * 0.5
    return x + block.second((scores + (mask[:, None] - 1) * 100).softmax(-1) @ x)


def _route(block, x, mask):
    weights, chosen = block.first(x).softmax(-1).topk(2)
    return x * (block.second(x).gather(2, chosen) * weights).sum(-1, keepdim=True)


def _extremes(block, x, mask):
    y = block.first(x)
    return y * (y.topk(2).values - y.topk(2, largest=False).values).mean(-1, keepdim=True)


# Each maps a block, [ROWS, LENGTH, WIDTH] and a mask of [ROWS, LENGTH] to [ROWS, LENGTH, WIDTH].
KINDS = {
    "linear": lambda block, x, mask: block.first(x),
    "relu": lambda block, x, mask: block.first(x).relu(),
    "residual": lambda block, x, mask: x + block.second(F.gelu(block.first(block.norm(x)))),
    "gated": lambda block, x, mask: block.first(x).sigmoid() * block.second(x).tanh(),
    "direct weight": lambda block, x, mask: x @ block.first.weight,
    "dropout": lambda block, x, mask: F.dropout(block.first(x), 0.1, block.training),
    "masked": lambda block, x, mask: block.first(x) * mask[..., None],
    "filled": lambda block, x, mask: block.first(x).masked_fill(mask[..., None] == 0, 0.0),
    "running sum": lambda block, x, mask: block.first(x).cumsum(1),
    "clamped": lambda block, x, mask: block.first(x).clamp(-1, 1),
    "padded": lambda block, x, mask: F.pad(block.first(x)[:, 1:], (0, 0, 1, 0)),
    "halves": lambda block, x, mask: torch.cat(block.first(x).chunk(2, -1)[::-1], -1),
    "scaled": lambda block, x, mask: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1) * block.norm.weight,
    "buffer": lambda block, x, mask: x + block.offset,
    "stopped": lambda block, x, mask: block.first(x.detach()) + block.second(x).detach(),
    "batch norm": lambda block, x, mask: block.batch_norm(x),
    "convolution": lambda block, x, mask: block.convolution(x).relu(),
    "recurrent": lambda block, x, mask: block.recurrent(x)[0],
    "wide": lambda block, x, mask: block.wide(x).relu().unflatten(2, (WIDTH, -1)).mean(-1),
    "attention": _attention,
    "router": _route,
    "extremes": _extremes,
}


class Block(nn.Module):
    def __init__(self, kind, rng):
        super().__init__()
        self.kind = kind
        self.first = nn.Linear(WIDTH, WIDTH, bias=rng.random() < 0.7)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.wide = nn.Linear(WIDTH, 1024)  # large enough for PopART to divide its state among replicas
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(LENGTH)
        self.convolution = nn.Conv1d(LENGTH, LENGTH, 3, padding=1)
        self.recurrent = rng.choice([nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True)
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x, mask):
        return KINDS[self.kind](self, x, mask)


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.has_tokens, self.derives_mask = rng.random() < 0.5, rng.random() < 0.4
        self.stem = nn.Embedding(WORDS, WIDTH) if self.has_tokens else nn.Linear(WIDTH, WIDTH)
        count = rng.randint(2, 5)
        self.blocks = nn.ModuleList(Block(rng.choice(list(KINDS)), rng) for _ in range(count))
        self.head = nn.Linear(WIDTH, WORDS, bias=rng.random() < 0.5)
        self.skips = {index: rng.randint(0, index) for index in range(count) if rng.random() < 0.2}
        self.shown = rng.randint(0, count) if rng.random() < 0.2 else None
        self.tied = self.has_tokens and rng.random() < 0.4
        if self.tied:
            self.head.weight = self.stem.weight
        if rng.random() < 0.2:
            for frozen in [self.stem, *self.blocks][: rng.randint(1, count)]:
                frozen.requires_grad_(False)

    def forward(self, x, mask, labels):
        if self.derives_mask:
            mask = 1 - mask * 0.5
        states = [self.stem(x)]
        for index, block in enumerate(self.blocks):
            y = block(states[-1], mask)
            states.append(y + states[self.skips[index]] if index in self.skips else y)
        logits = self.head(states[-1])
        outputs = {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}
        return outputs if self.shown is None else {**outputs, "state": states[self.shown]}


@dataclass
class Build:
    model: Model
    example: tuple
    options: dict
    optimizer: object


def random_build(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, training = Model(rng), rng.random() < 0.85
    x = torch.randint(WORDS, (ROWS, LENGTH)) if model.has_tokens else torch.randn(ROWS, LENGTH, WIDTH)
    example = x, torch.ones(ROWS, LENGTH), torch.randint(WORDS, (ROWS, LENGTH))
    layers = ["stem", *(f"blocks.{index}" for index in range(len(model.blocks))), "head"]
    scopes = {name: {} for name in layers}
    options = _placement(rng, model, scopes)
    _tie_blocks(rng, model, scopes, options)
    _serialization(rng, scopes)
    if rng.random() < 0.3:
        options.update(enable_fp16=True, enable_stochastic_rounding=rng.random() < 0.3)
    if rng.random() < 0.25:
        options["replicated_graph_count"] = 2
    if training:
        options.update(_recomputation(rng, scopes, options), **_training(rng, options))
    options["scopes"] = {name: settings for name, settings in scopes.items() if settings}
    names = OPTIMIZERS if "max_grad_norm" in options else OPTIMIZERS + UNCLIPPED_OPTIMIZERS
    optimizer = ik.Optimizer(rng.choice(names)) if training else None
    return Build(model.train(training), example, options, optimizer)


def _placement(rng, model, scopes):
    kind = rng.choices(["one IPU", "in turns", "pipeline", "mesh"], [2, 2, 10, 1])[0]
    if kind == "mesh":
        scopes[rng.choice(["stem", "head"])]["shard"] = {"weight": rng.choice([[0, -1], [-1, 0]])}
        return {"mesh": [2]}
    if kind == "one IPU":
        return {"accumulation_factor": rng.choice([1, 2])}
    layers = list(scopes)
    cuts = sorted(rng.sample(range(1, len(layers)), rng.randint(1, min(4, len(layers) - 1))))
    ipu = first = int(rng.random() < 0.12)
    scopes["stem"]["ipu"], used = first, {first}
    for cut in cuts:
        fresh = min(set(range(len(used) + 1)) - used)
        ipu = rng.choice(sorted(used - {ipu})) if len(used) > 1 and rng.random() < 0.35 else fresh
        scopes[layers[cut]]["ipu"] = ipu
        used.add(ipu)
    if model.tied and (kind == "pipeline" or rng.random() < 0.5):
        scopes["head"]["ipu"] = first
    pipelined = kind == "pipeline"
    return {"enable_pipelining": pipelined, "accumulation_factor": 12 if pipelined else rng.choice([1, 2])}


def _tie_blocks(rng, model, scopes, options):
    cuts = (settings.get("ipu") for settings in scopes.values())
    ipus = list(itertools.accumulate(cuts, lambda before, cut: before if cut is None else cut))[1:]
    one, other = rng.sample(range(len(model.blocks)), 2)
    if rng.random() < 0.3 and (ipus[one] == ipus[other] or not options.get("enable_pipelining")):
        model.blocks[other].first.weight = model.blocks[one].first.weight


def _serialization(rng, scopes):
    if rng.random() < 0.25:
        mode = rng.choice(["input_channels", "reducing_dim", "output_channels"])
        scopes[rng.choice(list(scopes))]["serialize"] = {"factor": 2, "mode": mode}


def _recomputation(rng, scopes, options):
    kind = rng.choices(["none", "scopes", "automatic"], [3, 4, 3])[0]
    if kind == "scopes":
        for name in rng.sample(list(scopes), rng.randint(1, len(scopes))):
            scopes[name]["recompute"] = True
    if kind != "automatic":
        return {}
    modes = ["Standard", "NormOnly", "RecomputeAll"]
    return {
        "auto_recomputation": rng.choice(modes + ["Pipeline"] * 6 * options.get("enable_pipelining", False))
    }


def _training(rng, options):
    chances = [
        (0.2, "max_grad_norm", 1.0),
        (0.15, "optimizer_state_offchip", True),
        (0.4 * ("replicated_graph_count" in options), "replicated_tensor_sharding", True),
        (0.5 * ("enable_fp16" in options), "loss_scaling", rng.choice([128.0, "auto"])),
    ]
    return {name: value for chance, name, value in chances if rng.random() < chance}


def main(folder, first, last):
    warnings.simplefilter("ignore")
    for seed in range(int(first), int(last) + 1):
        build = random_build(seed)
        quiet = {"compilation_progress_logger": lambda done, total: None}
        strategy = ik.IpuStrategy(device="emulator", dump_dir=f"{folder}/{seed}", **quiet, **build.options)
        try:
            strategy.build(build.model, build.example, optimizer=build.optimizer).close()
        except ik.IpuKitError as error:
            print(seed, type(error).__name__, " ".join(str(error).split())[:300])


if __name__ == "__main__":
    main(*sys.argv[1:])
