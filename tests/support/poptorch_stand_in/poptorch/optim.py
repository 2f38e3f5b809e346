"""PopTorch's optimizers. They only describe: `_updates` does the work."""

import torch

_HALF_OR_FLOAT = (torch.float16, torch.float32)
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_OWN_DEFAULTS = {"loss_scaling": 1.0, "max_grad_norm": float("inf"), "bias_correction": True}


class VariableAttributes:
    def __init__(self, variable_attributes, allowed_attributes):
        self._variable, self._allowed = set(variable_attributes), allowed_attributes

    def isConstant(self, attr):
        return attr not in self._variable

    def markAsConstant(self, attr):
        assert attr in self._allowed
        self._variable.discard(attr)


class Optimizer(torch.optim.Optimizer):
    def _describe(self, arguments, **defaults):
        """Every argument that is given is a variable."""
        params = arguments.pop("params")
        given = {name: value for name, value in arguments.items() if value is not None and name != "self"}
        torch.optim.Optimizer.__init__(
            self, params, {name: given.get(name, defaults[name]) for name in defaults}
        )
        for name in arguments.keys() - {"self", *defaults}:
            default = torch.float32 if name.endswith("accum_type") else _OWN_DEFAULTS.get(name)
            setattr(self, name, given.get(name, default))
            assert not name.endswith("accum_type") or getattr(self, name) in _HALF_OR_FLOAT
        self.variable_attrs = VariableAttributes(given, [*defaults, "loss_scaling"])
        self._state_dict = {"ipu_state": None, "ipu_param": None}
        self.ipu_state_is_dirty = self.host_state_is_dirty = False

    def state_dict(self):
        return self.get_state_dict()

    def get_state_dict(self):
        return {**self._state_dict, **torch.optim.Optimizer.state_dict(self)}

    def set_state_dict(self, state):
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError("This is not the state of an optimizer on an IPU.")
        self._state_dict = state
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def has_state(self):
        return self._state_dict["ipu_state"] is not None and self._state_dict["ipu_param"] is not None


# fmt: off
class SGD(Optimizer):
    def __init__(
        self, params, lr, momentum=None, dampening=None, weight_decay=None, nesterov=None, maximize=None,
        foreach=None, differentiable=None, loss_scaling=None, velocity_scaling=None, use_combined_accum=None,
        accum_type=None, velocity_accum_type=None, max_grad_norm=None,
    ):
        self._describe(dict(locals()), lr=lr, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False)


class Adam(Optimizer):
    def __init__(
        self, params, lr=None, betas=None, eps=None, weight_decay=None, amsgrad=None, foreach=None, maximize=None,
        capturable=None, differentiable=None, fused=None, loss_scaling=None, accum_type=None,
        first_order_momentum_accum_type=None, second_order_momentum_accum_type=None, max_grad_norm=None,
    ):
        self._describe(dict(locals()), **_ADAM)


class AdamW(Optimizer):
    def __init__(
        self, params, lr=None, betas=None, eps=None, weight_decay=None, amsgrad=None, maximize=None, foreach=None,
        capturable=None, differentiable=None, fused=None, loss_scaling=None, bias_correction=None,
        accum_type=None, first_order_momentum_accum_type=None, second_order_momentum_accum_type=None,
        max_grad_norm=None,
    ):
        self._describe(dict(locals()), **{**_ADAM, "weight_decay": 1e-2})


class RMSprop(Optimizer):
    def __init__(
        self, params, lr=None, alpha=None, eps=None, weight_decay=None, momentum=None, centered=None,
        foreach=None, maximize=None, differentiable=None, loss_scaling=None, accum_type=None,
        first_order_momentum_accum_type=None, second_order_momentum_accum_type=None, use_tf_variant=None,
    ):
        self._describe(dict(locals()), lr=1e-2, alpha=0.99, eps=1e-8, weight_decay=0.0, momentum=0.0, centered=False)


class LAMB(Optimizer):
    def __init__(
        self, params, lr=None, betas=None, eps=None, weight_decay=None, bias_correction=None, loss_scaling=None,
        max_weight_norm=None, accum_type=None, first_order_momentum_accum_type=None,
        second_order_momentum_accum_type=None,
    ):
        self._describe(dict(locals()), **{**_ADAM, "weight_decay": 1e-2}, max_weight_norm=65500.0)
# fmt: on
