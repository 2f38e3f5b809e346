"""Follows the model's scopes while PopTorch traces it, and starts its blocks where the graph's placement does."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import Any, Callable

import torch

from ipu_kit.capture.sites import Link, ScopeTracker
from ipu_kit.errors import ModelError
from ipu_kit.graph.ir import Graph, Node, Scope
from ipu_kit.graph.placement import scopes_entered
from ipu_kit.graph.scope_settings import ScopeTable, Settings
from ipu_kit.graph.stages import number_stages
from ipu_kit.strategy.scope_recorder import ACTIVE_RECORDER


@dataclass(frozen=True, order=True)
class Block:
    stage: int
    ipu: int

    @property
    def name(self) -> str:
        return f"stage{self.stage}_ipu{self.ipu}"


class BlockPlan:
    """An operator's place changes only where a scope begins or ends, so hooks on scopes can reproduce it."""

    def __init__(self, placed: Graph) -> None:
        entries = dict(scopes_entered(number_stages(placed, pipelined=False)))
        nodes = list(entries)
        self.blocks = sorted({_block_of(node) for node in nodes}) or [Block(0, 0)]
        self.first = _block_of(nodes[0]) if nodes else self.blocks[0]
        self.on_entry: dict[Scope, Block] = {}
        self.on_exit: dict[Scope, Block] = {}
        seen: set[Scope] = set()
        for previous, node in zip([*nodes[:1], *nodes], nodes):
            chain, block = node.scope.chain(), _block_of(node)
            entered = [link for link in entries[node] if link not in seen]
            seen.update(entered)
            if block == _block_of(previous):
                continue
            if entered:
                self.on_entry.update(dict.fromkeys(entered, block))
            else:  # back from a detour, such as an expert
                self.on_exit.update({link: block for link in previous.scope.chain() if link not in chain})

    def stages(self, poptorch: ModuleType) -> list[Any]:
        """Listed by name, since PopTorch would otherwise take two blocks on one IPU for one stage."""
        return [poptorch.Stage(block.name).ipu(block.ipu) for block in self.blocks]


def _block_of(node: Node) -> Block:
    return Block(node.placement.stage or 0, node.placement.ipu)


_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


class Script:
    """What capture learned of the forward pass, which PopTorch's trace then goes through again."""

    def __init__(self, placed: Graph, patterns: Mapping[str, Settings], precision: str | None) -> None:
        self.plan, self.table, self.training = BlockPlan(placed), ScopeTable(patterns), placed.training
        self.root_settings = {"precision": precision or "fp32", **self.table.own(placed.scopes[0])}
        # A model with weights of both types does its own casts, unless the strategy names a precision.
        dtypes = {entry.host_dtype for entry in placed.state.values() if entry.is_parameter}
        self.keeps_types = (
            precision is None
            and "float16" in dtypes
            and not any("precision" in node.settings for node in placed.nodes)
        )
        self.entries: dict[str, list[Scope]] = defaultdict(list)  # into each path, in order
        for scope in placed.scopes:
            self.entries[str(scope)].append(scope)


@dataclass(frozen=True)
class _Frame:
    chain: list[Scope]
    settings: Settings
    name_scopes: ExitStack
    is_checkpoint: bool = False


class Follower:
    """For one forward pass. It is also the scope recorder that named blocks report to."""

    def __init__(self, poptorch: ModuleType, model: torch.nn.Module, script: Script) -> None:
        self._poptorch, self._model, self._script = poptorch, model, script
        self._tracker = ScopeTracker(model)
        self._counts: Counter[str] = Counter()
        self._scopes: dict[Link, Scope] = {}
        self._frames = [_Frame(self._chain(self._tracker.current), script.root_settings, ExitStack())]
        self._block: Block | None = None

    @property
    def settings(self) -> Settings:
        return self._frames[-1].settings

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.settings["precision"]]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for module in list(self._model.modules())[1:]:
                hook = module.register_forward_pre_hook(self._enter_module, prepend=True, with_kwargs=True)
                cleanup.enter_context(hook)
                cleanup.enter_context(module.register_forward_hook(self._exit_module))
            cleanup.enter_context(self._tracker.installed())  # Its hooks go in front of those above.
            cleanup.callback(ACTIVE_RECORDER.reset, ACTIVE_RECORDER.set(self))
            self.start(self._script.plan.first)
            yield
        for path, entries in self._script.entries.items():
            if self._counts[path] < len(entries):
                raise _diverged(path)

    def start(self, block: Block | None) -> None:
        if block is not None and block != self._block:
            self._block = block
            self._poptorch.Block.start(block.name, block.ipu)

    def enter(self, name: str, settings: Mapping[str, Any]) -> None:
        self._tracker.enter(name, settings)
        self._push()

    def exit(self) -> None:
        self._tracker.exit()
        self._pop()

    def cast(self, value: Any) -> Any:
        """`value` with its floats in the precision of the current scope."""
        return value if self._script.keeps_types else map_floats(lambda tensor: tensor.to(self.dtype), value)

    def _enter_module(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        outer = self.dtype
        self._push(is_leaf=next(module.children(), None) is None)
        return None if self.dtype == outer else self.cast((args, kwargs))

    def _exit_module(self, _module: torch.nn.Module, _args: Any, result: Any) -> Any:
        inner = self.dtype
        if self._frames[-1].is_checkpoint:
            result = map_floats(self._poptorch.recomputationCheckpoint, result)
        self._pop()
        return result if self.dtype == inner else self.cast(result)

    def _push(self, is_leaf: bool = False) -> None:
        outer, chain = self._frames[-1], self._chain(self._tracker.current)
        own: dict[str, Any] = {}
        name_scopes = ExitStack()
        for scope in chain[len(outer.chain) :]:  # A container, such as a ModuleList, is passed on the way.
            own.update(self._script.table.own(scope))
            self.start(self._script.plan.on_entry.get(scope))
            if scope.name:
                name_scopes.enter_context(self._poptorch.NameScope(scope.name))
        # `**` sets each leaf too, and a checkpoint after every operator would leave nothing to recompute.
        is_region = bool(own.get("recompute")) and not (is_leaf and outer.settings.get("recompute"))
        self._frames.append(
            _Frame(chain, {**outer.settings, **own}, name_scopes, is_region and self._script.training)
        )

    def _pop(self) -> None:
        frame = self._frames.pop()
        frame.name_scopes.close()
        self.start(self._script.plan.on_exit.get(frame.chain[-1]))

    def _chain(self, link: Link | None) -> list[Scope]:
        """The captured scopes from the root down to `link`."""
        if link is None:
            return []
        above = self._chain(link.parent)
        if link not in self._scopes:
            path = str(link)
            entries = self._script.entries.get(path, [])
            if self._counts[path] == len(entries):
                raise _diverged(path)
            self._scopes[link] = entries[self._counts[path]]
            self._counts[path] += 1
        return [*above, self._scopes[link]]


def _diverged(path: str) -> ModelError:
    return ModelError(
        f"Under PopTorch the model runs {repr(path) if path else 'its top level'} otherwise than when it was "
        "captured. Make `forward` take the same path on every call, whether torch.jit is tracing or not."
    )


def map_floats(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Also inside the named tuples, dict classes and dataclasses that modules pass to each other."""
    if isinstance(value, torch.Tensor):
        return function(value) if value.is_floating_point() else value
    if isinstance(value, (tuple, list)):
        items = [map_floats(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_floats(function, item)
        return result
    if is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in fields(value):
            object.__setattr__(instance, field.name, map_floats(function, getattr(value, field.name, None)))
        return instance
    return value
