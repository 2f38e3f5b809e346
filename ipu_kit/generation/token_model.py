"""A language model as the graph of one token of one sequence. It is what a bundle stores.

Its inputs are the token, its position, the cache and, for an encoder-decoder, the source. Its outputs are the
logits and what the token adds to the cache. A `KEYS_OR_VALUES` input is taken to hold that addition already.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipu_kit.graph.ir import Graph, Port, TensorType

TOKEN, POSITION, LOGITS = "token", "position", "logits"
# The prefixes of the other ports' names.
KEYS_OR_VALUES = "kv_"  # one entry for each position, along the last axis but one
RECURRENT = "recurrent_"  # replaced by each token
SOURCE = "source_"
NEW = "new_"  # before the name of the input that this output updates


def key_and_value_names(layer: int) -> list[str]:
    return [f"{KEYS_OR_VALUES}{layer}_{kind}" for kind in ("keys", "values")]


@dataclass(frozen=True)
class Facts:
    """What the host needs to know of the model, in JSON's types."""

    max_length: int
    vocab_size: int
    source_vocab_size: int | None
    generation_config: dict[str, Any]
    transcribes: bool  # its prompt names a language and a task, and is left out of the result


@dataclass(frozen=True)
class TokenModel:
    graph: Graph
    facts: Facts

    def ports(self, prefix: str) -> list[Port]:
        return [port for port in self.graph.inputs if port.name.startswith(prefix)]

    @property
    def sources(self) -> dict[str, TensorType]:
        """The encoder's inputs, under the model's names and for one row."""
        return {port.name[len(SOURCE) :]: self.graph.types[port.tensor] for port in self.ports(SOURCE)}
