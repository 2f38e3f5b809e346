"""BERT, GPT-2, ViT and ResNet-50 in plain PyTorch, and Graphcore's benchmark configurations rebuilt with them."""

import itertools
import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ipu_kit as ik

KNOWN_GOOD = {
    config["id"]: config
    for config in json.loads((Path(__file__).parents[1] / "data/known-good-configs.json").read_text())[
        "configs"
    ]
}
BERT_LARGE = {"layers": 24, "hidden": 1024, "heads": 16, "vocab": 30522}
# From PopLiner's tests: the bytes in single-IPU compiler profiles, code and exchange included.
PROFILED_TOTALS = {
    "A, embedding and layers 0-11": 470_821_068,
    "A, layers 12-23": 403_195_814,
    "B": 103_077_866,
}


class Attention(nn.Module):
    def __init__(self, hidden, heads, causal, dropout):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        rows, length, hidden = x.shape
        q, k, v = (
            part.reshape(rows, length, self.heads, -1).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)
        )
        scores = q @ k.transpose(2, 3) * (hidden // self.heads) ** -0.5
        if self.causal:
            scores = scores + torch.full((length, length), -1e4).triu(1)
        return self.out((self.dropout(scores.softmax(-1)) @ v).transpose(1, 2).reshape(rows, length, hidden))


class Layer(nn.Module):
    def __init__(self, hidden, heads, causal, dropout):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(hidden), Attention(hidden, heads, causal, dropout)
        self.norm2 = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential(nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Tokens(nn.Module):
    def __init__(self, vocab, hidden, length):
        super().__init__()
        self.words = nn.Embedding(vocab, hidden)
        self.positions = nn.Parameter(torch.zeros(length, hidden))

    def forward(self, tokens):
        return self.words(tokens) + self.positions[: tokens.shape[1]]


class Patches(nn.Module):
    def __init__(self, hidden, patch, length):
        super().__init__()
        self.project = nn.Conv2d(3, hidden, patch, patch)
        self.first = nn.Parameter(torch.zeros(1, 1, hidden))
        self.positions = nn.Parameter(torch.zeros(length, hidden))

    def forward(self, images):
        patches = self.project(images).flatten(2).transpose(1, 2)
        return torch.cat([self.first.expand(len(images), -1, -1), patches], 1) + self.positions


class Head(nn.Module):
    """Scores the first `positions` of each sequence, or all of them."""

    def __init__(self, hidden, classes, positions=None, transform=False):
        super().__init__()
        self.positions = positions
        self.transform = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU()) if transform else nn.Identity()
        self.norm, self.scores = nn.LayerNorm(hidden), nn.Linear(hidden, classes)

    def forward(self, x):
        return self.scores(self.norm(self.transform(x[:, : self.positions])))


class Transformer(nn.Module):
    def __init__(self, embed, head, layers, hidden, heads, causal=False, dropout=0.0):
        super().__init__()
        self.embed = embed
        self.layers = nn.ModuleList(Layer(hidden, heads, causal, dropout) for _ in range(layers))
        self.head = head

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def squad_bert(layers, hidden, heads, vocab, dropout=0.0):
    return Transformer(Tokens(vocab, hidden, 512), Head(hidden, 2), layers, hidden, heads, dropout=dropout)


def language_model(layers, hidden, heads, vocab, length, positions=None, dropout=0.0):
    """With a tied head: BERT's if it scores only some `positions`, else GPT-2's."""
    is_bert = positions is not None
    embed, head = Tokens(vocab, hidden, max(length, 512 * is_bert)), Head(hidden, vocab, positions, is_bert)
    head.scores.weight = embed.words.weight
    return Transformer(embed, head, layers, hidden, heads, causal=not is_bert, dropout=dropout)


def _convolution(before, after, size, stride=1):
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.narrow = nn.Sequential(*_convolution(before, width, 1), nn.ReLU())
        self.widen = nn.Sequential(
            *_convolution(width, width, 3, stride), nn.ReLU(), *_convolution(width, 4 * width, 1)
        )
        self.shortcut = nn.Sequential(
            *(_convolution(before, 4 * width, 1, stride) if before != 4 * width else ())
        )

    def forward(self, x):
        return functional.relu(self.widen(self.narrow(x)) + self.shortcut(x))


class ResNet50(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Sequential(*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        widths = [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3
        self.layers = nn.Sequential(
            *(
                Bottleneck(4 * last, width, 2 if index and width != last else 1)
                for index, (last, width) in enumerate(zip([16, *widths], widths))
            )
        )
        self.head = nn.Linear(2048, classes)

    def forward(self, images):
        return self.head(self.layers(self.stem(images.float())).mean((2, 3)))


def tokens(*shape):
    return torch.zeros(shape, dtype=torch.long)


def on_meta(factory, *arguments, **keywords):
    with torch.device("meta"):
        return factory(*arguments, **keywords)


def training(model, inputs, optimizer="adamw", **settings):
    """The arguments of `plan`."""
    return {
        "model": model,
        "inputs": inputs,
        "loss": "cross_entropy",
        "optimizer": ik.Optimizer(optimizer, lr=1e-4, **settings),
    }


def _model_and_inputs(config):
    sizes, extra, rows, length = (
        config["architecture"],
        config["extra"],
        config["micro_batch"],
        config["sequence_length"],
    )
    if config["model"] == "resnet50":
        images = torch.zeros(rows, 3, config["image_size"], config["image_size"], dtype=torch.uint8)
        return on_meta(ResNet50, sizes["classes"]), (images, tokens(rows))
    if config["model"] == "vit-b16":
        ends = (
            on_meta(Patches, sizes["hidden"], sizes["patch"], length),
            on_meta(Head, sizes["hidden"], sizes["classes"], 1),
        )
        model = on_meta(Transformer, *ends, sizes["layers"], sizes["hidden"], sizes["heads"])
        return model, (torch.zeros(rows, 3, config["image_size"], config["image_size"]), tokens(rows, 1))
    dropout, positions = extra.get("attention_dropout", 0.1), extra.get("head_positions_per_sequence")
    if not extra.get("tied_embedding"):
        return on_meta(squad_bert, **sizes, dropout=dropout), (tokens(rows, length), tokens(rows, length))
    model = on_meta(language_model, **sizes, length=length, positions=positions, dropout=dropout)
    return model, (tokens(rows, length), tokens(rows, positions or length))


def vendor_cuts(config):
    if not config["layers_per_ipu"]:
        return {}
    starts = itertools.accumulate(config["layers_per_ipu"][:-1])
    cuts = {f"layers.{start}": {"ipu": ipu} for ipu, start in enumerate(starts, 1)}
    return {**cuts, "head": {"ipu": config["head_ipu"]}}


def _scopes(config):
    scopes = {}
    if config["recomputation"]:
        # Two checkpoints in each of ResNet's blocks and one after its stem come nearest to the vendor's 35.
        inner = ["stem", "layers.*.narrow"] if config["recomputation"] == "manual_checkpoints" else []
        inner += [
            f"layers.{layer}.mlp" for layer in config["extra"].get("extra_checkpoints_inside_layers", ())
        ]
        scopes.update({pattern: {"recompute": True} for pattern in ("layers.*", *inner)})
    if (factor := config["embedding_serialization_factor"] or 1) > 1:
        # LAMB needs the table whole, so for BERT only the head's matmul runs in slices.
        patterns = ["head.scores"] + ["embed.words"] * config["model"].startswith("gpt2")
        scopes.update({pattern: {"serialize": factor} for pattern in patterns})
    return {**scopes, **vendor_cuts(config)}


def rebuilt(config):
    """The strategy, and the arguments of `plan`."""
    model, inputs = _model_and_inputs(config)
    strategy = ik.IpuStrategy(
        micro_batch_size=config["micro_batch"],
        accumulation_factor=config["gradient_accumulation"],
        replicated_graph_count=config["replicas"],
        batches_per_step=config["device_iterations"],
        num_ipus=config["total_ipus"],
        enable_pipelining=config["ipus_per_replica"] > 1,
        enable_fp16=config["precision"]["weights"] == "fp16",
        enable_half_partial=config["precision"]["partials"] == "fp16",
        available_memory_proportion=config["available_memory_proportion"],
        scopes=_scopes(config),
    )
    optimizer = config["optimizer"]
    if optimizer is None:
        return strategy, {"model": model.eval(), "inputs": inputs[:1]}
    strategy = strategy.copy(
        optimizer_state_offchip=config["optimizer_state_offchip"],
        replicated_tensor_sharding=config["replicated_tensor_sharding"],
        loss_scaling=optimizer["loss_scaling"],
        use_no_bias_optimizer="NoBias" in optimizer["name"],
        accum_type=optimizer["accumulator"],
        accl1_type=optimizer["first_moment"].replace("shared_with_accumulator", optimizer["accumulator"]),
        accl2_type=optimizer["second_moment"],
    )
    name = optimizer["name"].lower().replace("nobiascorrection", "").replace("+momentum", "")
    return strategy, training(model, inputs, name, **({"momentum": 0.9} if name == "sgd" else {}))


def profiled_ranges():
    """The planned memory of each entry of PROFILED_TOTALS."""
    halves = ik.IpuStrategy(enable_fp16=True, enable_half_partial=True, scopes={"layers.12": {"ipu": 1}})
    a = halves.plan(on_meta(squad_bert, **BERT_LARGE).eval(), (tokens(1, 128),))
    small = on_meta(squad_bert, layers=3, hidden=64, heads=4, vocab=30522)
    b = ik.IpuStrategy(enable_fp16=True).plan(**training(small, (tokens(1, 128), tokens(1, 128))))
    return dict(zip(PROFILED_TOTALS, [*a.ipus, *b.ipus]))
