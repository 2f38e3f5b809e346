"""Proxies that check each use of an emulator object against the API table, and share no code with the emulator."""

import importlib
import importlib.util
import json
import os
from pathlib import Path

# Read as a file, as importing ipu_kit.spec would import this module again.
_PACKAGE = Path(importlib.util.find_spec("ipu_kit").origin).parent
API = json.loads((_PACKAGE / "spec/data/popart-api.json").read_text(encoding="utf-8"))

_PLAIN_TYPES = {
    "bool": bool,
    "std::string": str,
    "TensorId": str,
    "float": (int, float),
    "double": (int, float),
}
_PLAIN_TYPES.update(dict.fromkeys(["int", "int64_t", "unsigned", "size_t"], int))


def _members(name, kind):
    """A class's methods or properties, with those of its bases and of the class that it delegates to."""
    entry = API["classes"].get(name, {})
    members = {}
    for other in filter(None, [*entry.get("bases", []), entry.get("delegates_to")]):
        members.update(_members(other, kind))
    own = entry.get(kind, {})
    return {**members, **(API[own["$ref"]] if "$ref" in own else own)}


def _has_type(value, cpp_type):
    if cpp_type in _PLAIN_TYPES:
        return isinstance(value, _PLAIN_TYPES[cpp_type])
    if cpp_type in API["enums"] or cpp_type in API["classes"]:
        return type(value).__name__ == cpp_type
    if cpp_type == "std::map<std::string, std::string>":
        return isinstance(value, dict) and all(isinstance(item, str) for item in (*value, *value.values()))
    return True  # The emulator checks the other containers.


def _accepts(overload, args, kwargs):
    names = [argument["name"] for argument in overload["args"]]
    if not names or names == ["*args"]:  # The table does not count the arguments of every unnamed binding.
        return not kwargs and len(args) == overload.get("positional_only", len(args))
    required = {argument["name"] for argument in overload["args"] if "default" not in argument}
    rest = set(names[len(args) :])
    return len(args) <= len(names) and required & rest <= set(kwargs) <= rest


def _call(label, overloads, function, args, kwargs):
    if not any(_accepts(overload, args, kwargs) for overload in overloads):
        raise TypeError(
            f"PopART's {label} does not take {len(args)} arguments and the keywords {sorted(kwargs)}"
        )
    return _wrap(function(*_unwrap(args), **_unwrap(kwargs)))


def _unwrap(value):
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    if type(value) is dict:
        return {key: _unwrap(item) for key, item in value.items()}
    return value.__dict__["target"] if isinstance(value, StrictObject) else value


def _wrap(value):
    if type(value) is list:
        return [_wrap(item) for item in value]
    ours = type(value).__module__.startswith("ipu_kit.emulator") and type(value).__name__ in API["classes"]
    return _PROXIES.get(type(value).__name__, StrictObject)(value) if ours else value


class StrictName:
    """A class or a function of the module."""

    def __init__(self, name):
        self._name = name

    def _target(self):
        return getattr(importlib.import_module("ipu_kit.emulator"), self._name)

    def __call__(self, *args, **kwargs):
        classes = API["classes"]
        overloads = (
            classes[self._name]["constructors"] if self._name in classes else [API["functions"][self._name]]
        )
        return _call(self._name, overloads, self._target(), args, kwargs)

    def __getattr__(self, name):
        overloads = _members(self._name, "methods").get(name)
        if not overloads:
            raise AttributeError(f"PopART's {self._name} has no attribute {name!r}")
        return lambda *args, **kwargs: _call(name, overloads, getattr(self._target(), name), args, kwargs)

    def __instancecheck__(self, value):
        return isinstance(_unwrap(value), self._target())


class StrictObject:
    def __init__(self, target):
        self.__dict__["target"] = target

    def __getattribute__(self, name):
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        target = _unwrap(self)
        kind = type(target).__name__
        overloads = _members(kind, "methods").get(name)
        if overloads:
            method = vars(type(self)).get(name)
            function = method.__get__(self) if method else getattr(target, name)
            return lambda *args, **kwargs: _call(f"{kind}.{name}", overloads, function, args, kwargs)
        if name in _members(kind, "properties"):
            return _wrap(getattr(target, name))
        raise AttributeError(f"PopART's {kind} has no attribute {name!r}")

    def __setattr__(self, name, value):
        target, value = _unwrap(self), _unwrap(value)
        field = _members(type(target).__name__, "properties").get(name)
        if field is None or field["readonly"]:
            raise AttributeError(f"PopART's {type(target).__name__} has no attribute {name!r} to set")
        if not _has_type(value, field.get("type", "")):
            raise TypeError(f"PopART's {name} is {field['type']}, not {value!r}")
        setattr(target, name, value)

    def __dir__(self):
        kind = type(_unwrap(self)).__name__
        return [*_members(kind, "methods"), *_members(kind, "properties")]

    def __repr__(self):
        return repr(_unwrap(self))


def _hardware():
    state = os.environ.get("STRICT_POPART_HARDWARE", "available")
    if state not in ("available", "none", "busy"):
        raise ValueError(f"STRICT_POPART_HARDWARE is available, none or busy, not {state!r}")
    return state


def _emulated(name):
    return getattr(importlib.import_module("ipu_kit.emulator"), name)


def _as_seen(device):
    """Busy IPUs are listed, and can be selected on demand, but never attach."""
    if _hardware() == "busy":
        device.detach()
        device.attach = lambda: False
    return device


def _acquire(method, required):
    def acquire(self, *args, **kwargs):
        device = _as_seen(getattr(_unwrap(self), method)(*args, **kwargs))
        if _hardware() == "available" or (_hardware() == "busy" and device.connectionType.name == "OnDemand"):
            return device
        if required:
            raise _emulated("popart_exception")(f"Failed to acquire a device with {device.numIpus} IPUs")
        return None

    return acquire


class StrictDeviceManager(StrictObject):
    acquireAvailableDevice = _acquire("acquireAvailableDevice", required=True)
    acquireDeviceById = _acquire("acquireDeviceById", required=True)
    tryAcquireAvailableDevice = _acquire("acquireAvailableDevice", required=False)
    tryAcquireDeviceById = _acquire("acquireDeviceById", required=False)

    def enumerateDevices(self, *args, **kwargs):
        devices = _unwrap(self).enumerateDevices(*args, **kwargs)
        return [] if _hardware() == "none" else [_as_seen(device) for device in devices]


class StrictDeviceInfo(StrictObject):
    def __enter__(self):
        return self

    def __exit__(self, *error):
        _unwrap(self).__exit__(*error)


_PROXIES = {"DeviceManager": StrictDeviceManager, "DeviceInfo": StrictDeviceInfo}
