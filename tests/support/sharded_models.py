"""Small models to shard, serialise and quantise, and their training in eager PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional

import ipu_kit as ik

ROWS = 16  # in one step


class TiedModel(nn.Module):
    """Its vocabulary of 23 divides by no mesh."""

    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(23, 8, padding_idx=padding_idx)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 23)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.5)

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))

    @staticmethod
    def batch():
        return torch.randint(23, (ROWS, 5)), torch.randn(ROWS, 5, 23)


class SwiGLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(functional.silu(self.gate(x)) * self.up(x))

    @staticmethod
    def batch():
        return torch.randn(ROWS, 3, 8), torch.randn(ROWS, 3, 8)


class Attention(nn.Module):
    """Four heads, each scaled by one small weight that they share."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.gain = nn.Parameter(torch.rand(2) + 0.5)

    def forward(self, x):
        q, k, v = (f(x).reshape(-1, 3, 4, 2).transpose(1, 2) for f in (self.query, self.key, self.value))
        q = torch.cat([-q[..., 1:], q[..., :1]], dim=-1) * self.gain
        weights = (q @ k.transpose(2, 3)).softmax(dim=-1)
        return self.out((weights @ v).transpose(1, 2).reshape(-1, 3, 8))

    batch = staticmethod(SwiGLU.batch)


def strategy(**options):
    """With pipelining, one row a micro-batch, so that there are enough of them for the stages."""
    if options.get("enable_pipelining"):
        options = {"micro_batch_size": 1, "accumulation_factor": ROWS, **options}
    return ik.IpuStrategy(device="emulator", **options)


def sgd(parameters):
    return torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.1, momentum=0.9)


def train_eagerly(model, batches, make_optimizer=sgd):
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return model, optimizer


def assert_trains_like_eager(model, batches, *, tolerance=1e-5, **options):
    """Returns the ONNX graph that PopART was given."""
    expected, _ = train_eagerly(model, batches)
    arguments = {"loss": functional.mse_loss, "optimizer": sgd(model.parameters())}
    with strategy(**options).build(model, batches[0], **arguments) as session:
        for batch in batches:
            session.run(*batch)
        state = dict(session.state_dict())
        torch.testing.assert_close(state, dict(expected.state_dict()), rtol=0, atol=tolerance)
        return session.onnx_model.graph


def attribute(node, name):
    return next((item.s.decode() or item.i for item in node.attribute if item.name == name), None)


def ipus_of(graph, op):
    return [attribute(node, "__ipu_number") for node in graph.node if node.op_type == op]


def weight_shapes(graph, name):
    return [list(tensor.dims) for tensor in graph.initializer if tensor.name.startswith(name)]
