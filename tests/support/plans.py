"""Small models and shorthands for the tests of plans."""

import torch
from support import reference_models
from support.small_models import attributes, eager_update, emulated
from torch import nn

import ipu_kit as ik

RECOMPUTE_MARK = "__recompute_output_in_backward_pass"


def chain(*widths):
    return nn.Sequential(*(nn.Linear(before, after, bias=False) for before, after in zip(widths, widths[1:])))


def meta_chain(*widths):
    return reference_models.on_meta(chain, *widths)


def tiny_language_model(layers=4):
    torch.manual_seed(0)
    return reference_models.language_model(layers, hidden=16, heads=2, vocab=24, length=6)


def text(rows):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randint(24, (2, rows, 6), generator=generator))


def labelled(rows, width):
    return torch.zeros(rows, width), reference_models.tokens(rows)


def plan_training(model, inputs, optimizer="adamw", **options):
    return emulated(**options).plan(**reference_models.training(model, inputs, optimizer))


def build_training(model, inputs, optimizer="adamw", **options):
    return emulated(**options).build(**reference_models.training(model, inputs, optimizer))


def popart_session(session):
    return session._backend._session


def marks(session):
    """(scope, operator, its recomputation mark) for what PopART was given."""
    return [
        (node.name.rpartition("/")[0], node.op_type, attributes(node).get(RECOMPUTE_MARK))
        for node in session.onnx_model.graph.node
        if node.op_type != "Constant"
    ]


def assert_trains_like_torch(make_model, inputs, **options):
    """Two updates, against eager PyTorch on the whole batch."""
    model, reference = make_model(), make_model()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    x, y = inputs
    own = ik.Optimizer("sgd", lr=0.1, momentum=0.9)
    with emulated(**options).build(model, inputs, loss="cross_entropy", optimizer=own) as session:
        for _ in range(2):
            session.run(x, y)
            eager_update(lambda rows: reference(rows).flatten(0, -2), optimizer, x, y.flatten())
        torch.testing.assert_close(
            dict(session.state_dict()), dict(reference.state_dict()), atol=2e-5, rtol=0
        )
        return session.onnx_model
