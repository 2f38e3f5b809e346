"""A mixture of experts that runs in a session, in eager PyTorch, and across processes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import nn

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.graph.row_masks import TOKEN_COUNT, TOKEN_MEAN
from ipu_kit.parallel.exchange import global_gather, global_scatter, share, world_size
from ipu_kit.strategy import NameScopeHelper


class MixtureOutput(NamedTuple):
    output: torch.Tensor
    # 1 when tokens are spread evenly, and up to the number of experts when they are not.
    balance_loss: torch.Tensor
    # The tokens that a full expert turned away. With top-2 gating a token can count twice.
    dropped: torch.Tensor


class _Routes(NamedTuple):
    """One entry for each choice of each token, token by token."""

    expert: torch.Tensor
    slot: torch.Tensor  # its place in the expert's queue
    kept: torch.Tensor
    weight: torch.Tensor  # 0 if it is dropped


class MixtureOfExperts(nn.Module):
    """Sends each token, a vector on the last axis, to the one or two experts that a linear gate picks.

    Args:
        width: the size of a token.
        experts: modules from `[tokens, width]` to `[tokens, any width]`. With `group`, this process's own.
        top_k: 1 scales an expert's result by its probability; 2 mixes two by their relative probabilities.
        capacity_factor: each expert takes this many times its even share of the tokens; None for all of them.
        capacity: the number of tokens that each expert takes, in place of `capacity_factor`.
        ipus: in a session, the experts are dealt over this many IPUs from the enclosing one. By default each
            has its own.
        group: in eager PyTorch, the `torch.distributed` group whose processes each hold as many experts.
    """

    def __init__(
        self,
        width: int,
        experts: Iterable[nn.Module],
        *,
        top_k: int = 1,
        capacity_factor: float | None = 1.25,
        capacity: int | None = None,
        ipus: int | None = None,
        group: Any = None,
    ) -> None:
        super().__init__()
        members = list(experts) if isinstance(experts, Iterable) else []
        if not members or not all(isinstance(member, nn.Module) for member in members):
            raise ConfigError(f"experts must be a list of one or more torch modules, not {experts!r}.")
        ranks = 1 if group is None else world_size(group)
        if ranks < 1:
            raise ConfigError(
                "This process is not in `group`. Build the layer on the group's processes only."
            )
        if capacity_factor is not None and not (
            isinstance(capacity_factor, Real) and 0 < capacity_factor < math.inf
        ):
            raise ConfigError(f"capacity_factor must be a positive number or None, not {capacity_factor!r}.")
        self.num_experts = ranks * len(members)
        self.top_k = _count("top_k", top_k, min(2, self.num_experts))
        self.capacity_factor = capacity_factor
        self.capacity = None if capacity is None else _count("capacity", capacity)
        self.ipus = len(members) if ipus is None else _count("ipus", ipus, len(members))
        self.group = group if ranks > 1 else None
        self.gate = nn.Linear(_count("width", width), self.num_experts, bias=False)
        self.experts = nn.ModuleList(members)

    def extra_repr(self) -> str:
        limit = f"capacity={self.capacity}" if self.capacity else f"capacity_factor={self.capacity_factor}"
        return f"top_k={self.top_k}, {limit}, ipus={self.ipus}"

    def slots(self, tokens: int) -> int:
        """How many of `tokens` each expert takes. Earlier tokens come first."""
        if self.capacity is not None:
            return min(tokens, self.capacity)
        if self.capacity_factor is None:
            return tokens
        # Rounded first, so that 1.1 * 10 is 11 slots rather than 12.
        share_of_tokens = round(self.capacity_factor * self.top_k * tokens / self.num_experts, 9)
        return min(tokens, max(1, math.ceil(share_of_tokens)))

    def forward(self, x: torch.Tensor) -> MixtureOutput:
        shape = [int(size) for size in x.shape]
        if shape[-1:] != [self.gate.in_features]:
            raise ModelError(
                f"The last axis must be the width, {self.gate.in_features}, but the shape is {shape}."
            )
        count = math.prod(shape[:-1])
        tokens = x.reshape(count, shape[-1])
        scores = self.gate(tokens)
        # fp16 cannot count past 2048.
        with NameScopeHelper("routing", precision="fp32"):
            routes, balance_loss = self._route(
                scores.to(torch.promote_types(scores.dtype, torch.float32)), count
            )
            turned_away = (~routes.kept).float().reshape(count, self.top_k)
            with NameScopeHelper(TOKEN_COUNT):
                by_choice = turned_away.sum(dim=0)
            dropped = by_choice.long().sum()
        results = (
            self._run_in_slots(tokens, routes) if torch.jit.is_tracing() else self._run_ragged(tokens, routes)
        )
        weighted = results * routes.weight.to(results.dtype).unsqueeze(1)
        width = int(results.shape[1])
        output = weighted.reshape(count, self.top_k, width).sum(dim=1) if self.top_k > 1 else weighted
        return MixtureOutput(output.reshape(*shape[:-1], width), balance_loss, dropped)

    def _route(self, scores: torch.Tensor, count: int) -> tuple[_Routes, torch.Tensor]:
        probabilities = scores.softmax(dim=1)
        numbers = torch.arange(self.num_experts)
        choices = scores.argmax(dim=1, keepdim=True)
        is_first = choices == numbers
        if self.top_k == 2:
            second = scores.masked_fill(is_first, -math.inf).argmax(dim=1, keepdim=True)
            choices = torch.cat([choices, second], dim=1)
        chosen = (choices.unsqueeze(2) == numbers).to(scores.dtype)  # [tokens, top_k, experts]
        weight = (chosen * probabilities.unsqueeze(1)).sum(dim=2)
        if self.top_k == 2:
            weight = weight / weight.sum(dim=1, keepdim=True)
        # A token picks an expert at most once, so its slot is the number of earlier tokens that did.
        queues = chosen.sum(dim=1).cumsum(dim=0) - 1
        slot = (chosen * queues.unsqueeze(1)).sum(dim=2).long().reshape(-1)
        kept = slot < self.slots(count)
        with NameScopeHelper(TOKEN_MEAN):
            firsts, total = is_first.to(scores.dtype).sum(dim=0), probabilities.sum(dim=0)
        balance_loss = (firsts / max(count, 1) * total).sum() * (self.num_experts / max(count, 1))
        return _Routes(
            choices.reshape(-1), slot, kept, weight.reshape(-1) * kept.to(scores.dtype)
        ), balance_loss

    def _run_in_slots(self, tokens: torch.Tensor, routes: _Routes) -> torch.Tensor:
        """With static shapes: every expert runs on all its slots. What the empty ones give is unused."""
        if self.group is not None:
            raise ModelError(
                "A session needs all the experts in one process. Build the layer without `group`."
            )
        slots = self.slots(int(tokens.shape[0]))
        place = routes.expert * slots + routes.slot
        place = torch.where(routes.kept, place, torch.full_like(place, -1))
        places = torch.arange(self.num_experts * slots).unsqueeze(1)
        occupant = (places == place).to(torch.int32).argmax(dim=1)
        token_of_choice = torch.arange(int(place.shape[0])) // self.top_k
        queues = tokens.index_select(0, token_of_choice.index_select(0, occupant)).split(slots)
        results = []
        for index, (expert, queue) in enumerate(zip(self.experts, queues)):
            with NameScopeHelper(ipu_offset=index * self.ipus // self.num_experts):
                results.append(expert(queue))
        return _joined(results, [slots] * len(results)).index_select(0, place * routes.kept.long())

    def _run_ragged(self, tokens: torch.Tensor, routes: _Routes) -> torch.Tensor:
        """Every expert runs on its own tokens only, which with a group come from all processes."""
        kept = routes.kept.nonzero().squeeze(1)
        order = kept[routes.expert[kept].argsort(stable=True)]
        rows = tokens[order // self.top_k]
        sent = received = routes.expert[kept].bincount(minlength=self.num_experts)
        if self.group is not None:
            received = self._counts_for_this_rank(sent)
            rows = global_scatter(rows, sent, received, self.group)
        sizes = received.reshape(-1, len(self.experts)).sum(dim=0).tolist()
        rows = _joined([expert(queue) for expert, queue in zip(self.experts, rows.split(sizes))], sizes)
        if self.group is not None:
            rows = global_gather(rows, sent, received, self.group)
        return rows.new_zeros(len(routes.kept), rows.shape[1]).index_copy(0, order, rows)

    def _counts_for_this_rank(self, sent: torch.Tensor) -> torch.Tensor:
        counts = share(sent.reshape(-1, len(self.experts)).tolist(), self.group)
        sizes = [len(table[0]) for table in counts]
        if len(set(sizes)) > 1:
            raise ConfigError(f"Every process must hold the same number of experts, but they hold {sizes}.")
        return torch.tensor([table[torch.distributed.get_rank(self.group)] for table in counts]).reshape(-1)


def _joined(results: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
    shapes = [[int(n) for n in result.shape] if torch.is_tensor(result) else [] for result in results]
    for index, (shape, size) in enumerate(zip(shapes, sizes)):
        if len(shape) != 2 or shape != [size, shapes[0][1]]:
            found = shape or type(results[index]).__name__
            raise ModelError(
                f"Expert {index} gave {found} for {size} tokens. Each expert must return one tensor, "
                "with a row for each token and as many columns as the others."
            )
    return torch.cat(results)


def _count(name: str, value: object, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= most:
        allowed = "a positive integer" if most == math.inf else f"an integer from 1 to {most}"
        raise ConfigError(f"{name} must be {allowed}, not {value!r}.")
    return int(value)
