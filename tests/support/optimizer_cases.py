"""Models, optimizers and recorded trajectories that the optimizer tests share."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn, optim

import ipu_kit as ik
from ipu_kit.optim.binding import BoundOptimizer

TORCH_OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.1, "weight_decay": 0.05}),
    "momentum": (optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.05}),
    "nesterov": (optim.SGD, {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.05}),
    "adam": (optim.Adam, {"lr": 0.02, "betas": (0.8, 0.99), "weight_decay": 0.05}),
    "adamw": (optim.AdamW, {"lr": 0.02, "weight_decay": 0.1}),
    "adamax": (optim.Adamax, {"lr": 0.02, "weight_decay": 0.05}),
    "adagrad": (optim.Adagrad, {"lr": 0.05, "initial_accumulator_value": 0.1, "weight_decay": 0.05}),
    "adadelta": (optim.Adadelta, {"rho": 0.8, "eps": 1e-3, "weight_decay": 0.05}),
    "rmsprop": (optim.RMSprop, {"lr": 0.01, "alpha": 0.9, "weight_decay": 0.05}),
    "rmsprop_momentum": (optim.RMSprop, {"lr": 0.005, "alpha": 0.9, "momentum": 0.8}),
    "rmsprop_centered": (optim.RMSprop, {"lr": 0.005, "alpha": 0.9, "momentum": 0.5, "centered": True}),
}

PADDLE_CASES = {
    case["name"]: case
    for case in json.loads(
        (Path(__file__).parents[1] / "data" / "paddle-optimizer-trajectories.json").read_text()
    )["cases"]
}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def batches(count, rows=8):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(rows, 4, generator=generator), torch.randn(rows, 3, generator=generator))
        for _ in range(count)
    ]


def grouped_optimizer(name, model):
    """Biases first, so that the optimizer's order is not the model's, and with values of their own."""
    kind, arguments = TORCH_OPTIMIZERS[name]
    biases = {"params": [model[2].bias, model[0].bias], "weight_decay": 0.0, "lr": 0.03}
    return kind([biases, {"params": [model[0].weight, model[2].weight]}], **arguments)


def train_in_torch(model, optimizer, data, scheduler=None, max_grad_norm=None):
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()


def shapes_of(model):
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def bind(optimizer, model):
    return BoundOptimizer(optimizer, dict(model.named_parameters()), shapes_of(model))


def assert_same_weights(model, reference, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


def assert_same_state(ours, theirs, **tolerances):
    def flat(state_dict):
        """torch 2.0 counts some steps in ints, and keeps None for SGD with no momentum."""
        return {
            (number, slot): torch.as_tensor(value).float()
            for number, slots in state_dict["state"].items()
            for slot, value in slots.items()
            if value is not None
        }

    torch.testing.assert_close(flat(ours), flat(theirs), **tolerances)


def paddle_model(weights):
    model = nn.Linear(4, 3)
    model.load_state_dict(
        {"weight": torch.tensor(weights["weight"]).T, "bias": torch.tensor(weights["bias"])}
    )
    return model


def paddle_optimizer(case):
    arguments = dict(case["hyperparameters"])
    name = case["optimizer"].lower()
    if "beta1" in arguments:
        arguments["betas"] = (arguments.pop("beta1"), arguments.pop("beta2"))
    spelling = {
        "learning_rate": "lr",
        "epsilon": "eps",
        "use_nesterov": "nesterov",
        "lamb_weight_decay": "weight_decay",
        "rho": "alpha" if name == "rmsprop" else "rho",
    }
    return ik.Optimizer(name, **{spelling.get(key, key): value for key, value in arguments.items()})


def paddle_batches(case):
    return [(torch.tensor(batch["input"]), torch.tensor(batch["target"])) for batch in case["batches"]]


def paddle_state(case):
    return {
        key: np.array(value, np.float32) for key, value in case["after_step_3"]["optimizer_state"].items()
    }


def as_poptorch(base, parameters, attributes, **arguments):
    """An optimizer shaped as poptorch.optim's: a subclass of torch's, with settings as attributes."""
    optimizer = type(base.__name__, (base,), {"__module__": "poptorch.optim"})(parameters, **arguments)
    vars(optimizer).update(variable_attrs=None, **attributes)
    return optimizer
