"""The optimizer as the device runs it: PopART's rules, on state under PopART's names."""

import torch
from poptorch._native import Error

_RATE = "learningRate___specific___"


class Updater:
    def __init__(self, optimizer, names, weights):
        """`names` maps the id of each host parameter to its name, and `weights` are those that get gradients."""
        self._kind, self._optimizer, self._names = type(optimizer).__name__, optimizer, names
        self._weights, self.values = weights, {}
        self.take_values(optimizer)
        self.state = {
            prefix + name: torch.zeros(() if prefix == "Step___" else weight.shape, dtype=dtype)
            for name, weight in weights.items()
            for prefix, dtype in self._slots(self.values[name]).items()
        }

    def take_values(self, optimizer):
        listed = {self._names[id(p)]: group for group in optimizer.param_groups for p in group["params"]}
        for name in self._weights:  # One that is in no group is trained all the same.
            values = {key: listed.get(name, optimizer.defaults)[key] for key in optimizer.defaults}
            for key, old in self.values.get(name, {}).items():
                if values[key] != old and optimizer.variable_attrs.isConstant(key):
                    raise Error(f"{key} was compiled as a constant.", "popart_exception")
            self.values[name] = values

    def _slots(self, values):
        optimizer = self._optimizer
        has_momentum = values.get("momentum") or not optimizer.variable_attrs.isConstant("momentum")
        if self._kind == "SGD":
            return {"Accl1___": optimizer.velocity_accum_type} if has_momentum else {}
        first, second = optimizer.first_order_momentum_accum_type, optimizer.second_order_momentum_accum_type
        if self._kind == "RMSprop":
            optional = {"Accl2___": values["centered"] and first, "Accl3___": has_momentum and torch.float32}
            return {"Accl1___": first, **{prefix: dtype for prefix, dtype in optional.items() if dtype}}
        return {
            "Accl1___": first,
            "Accl2___": second,
            **({"Step___": torch.float32} if self._corrects else {}),
        }

    @property
    def _corrects(self):
        return self._kind != "LAMB" or self._optimizer.bias_correction

    def read(self):
        rates = {
            _RATE + name: torch.tensor(values["lr"], dtype=float) for name, values in self.values.items()
        }
        return {"ipu_state": {key: tensor.clone() for key, tensor in self.state.items()}, "ipu_param": rates}

    def write(self, state):
        """Each tensor is read from its address, whatever its strides, shape or type."""
        for key, tensor in self.state.items():
            given = state["ipu_state"][key]
            assert (given.dtype, given.numel()) == (tensor.dtype, tensor.numel()), f"{key} would be garbage."
            tensor.copy_(given.as_strided(tensor.shape, tensor.stride()))
        for name, values in self.values.items():
            values["lr"] = float(state["ipu_param"].get(_RATE + name, values["lr"]))

    @torch.no_grad()
    def update(self, gradients, summed):
        """`gradients` are means. PopART holds them times the loss scale, summed over `summed` micro-batches."""
        limit = getattr(self._optimizer, "max_grad_norm", float("inf"))
        if self._kind == "SGD":
            if self.state and limit != float("inf"):
                raise NotImplementedError("The stand-in does not clip a velocity.")
            limit /= self._optimizer.loss_scaling * summed
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
        rule = {"SGD": self._sgd, "RMSprop": self._rmsprop}.get(self._kind, self._adam)
        for name, weight in self._weights.items():
            slots = {key[:5]: tensor for key, tensor in self.state.items() if key.partition("___")[2] == name}
            values = self.values[name]
            step = rule(weight.float(), gradients[name] * min(1, limit / norm), slots, values)
            weight.copy_(weight - values["lr"] * step)

    def _sgd(self, weight, gradient, slots, values):
        gradient = gradient + values["weight_decay"] * weight
        if not slots:
            return gradient
        scale = self._optimizer.loss_scaling  # is also the velocity's
        velocity = (
            _blend(slots["Accl1"], values["momentum"], (1 - values["dampening"]) * scale * gradient) / scale
        )
        return gradient + values["momentum"] * velocity if values["nesterov"] else velocity

    def _rmsprop(self, weight, gradient, slots, values):
        gradient, alpha = gradient + values["weight_decay"] * weight, values["alpha"]
        variance = _blend(slots["Accl1"], alpha, (1 - alpha) * gradient**2)
        if "Accl2" in slots:
            variance = variance - _blend(slots["Accl2"], alpha, (1 - alpha) * gradient) ** 2
        step = gradient / (variance.sqrt() + values["eps"])
        return _blend(slots["Accl3"], values["momentum"], step) if "Accl3" in slots else step

    def _adam(self, weight, gradient, slots, values):
        (beta1, beta2), decay = values["betas"], values["weight_decay"] * weight
        gradient, decay = (gradient + decay, 0) if self._kind == "Adam" else (gradient, decay)
        first = _blend(slots["Accl1"], beta1, (1 - beta1) * gradient)
        second = _blend(slots["Accl2"], beta2, (1 - beta2) * gradient**2)
        if self._corrects:
            count = float(slots["Step_"].add_(1))
            first, second = first / (1 - beta1**count), second / (1 - beta2**count)
        step = first / (second.sqrt() + values["eps"]) + decay
        if self._kind != "LAMB" or not (weight.any() and step.any()):
            return step
        return step * weight.norm().clamp(max=values["max_weight_norm"]) / step.norm()


def _blend(slot, decay, term):
    return slot.copy_(decay * slot.float() + term).float().clone()
