"""A generator in a bundle: the graph of one token, with the generation_config and the tokenizer beside it."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from ipu_kit.capture.bundle import Bundle
from ipu_kit.errors import ConfigError
from ipu_kit.generation.text import Tokenizer
from ipu_kit.generation.token_model import Facts, TokenModel

NOTES, TOKENIZER = "generation.json", "tokenizer.json"


def add_files(model: TokenModel, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Those that `write_bundle` does not write itself."""
    notes = {"facts": asdict(model.facts)}
    if tokenizer is not None:
        notes["tokenizer"] = {
            "chat_template": tokenizer.chat_template,
            "special_tokens": tokenizer.special_tokens,
        }
        (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
    (folder / NOTES).write_text(json.dumps(notes, indent=1), encoding="utf-8")


def read(
    bundle: Bundle, max_length: int | None, max_source_length: int | None
) -> tuple[TokenModel, Tokenizer | None]:
    """The lengths are part of the graph. The batch size is not."""
    graph, notes = bundle.generation_graph(), json.loads(bundle.read_text(NOTES))
    model = TokenModel(graph, Facts(**notes["facts"]))
    source = model.sources.get("input_ids")
    for name, asked, fixed in (
        ("max_length", max_length, model.facts.max_length),
        ("max_source_length", max_source_length, source and source.size),
    ):
        if asked not in (None, fixed):
            raise ConfigError(
                f"The bundle was exported with {name}={fixed}, not {asked}. Leave it out, or export again."
            )
    return model, Tokenizer(
        bundle.read_text(TOKENIZER), **notes["tokenizer"]
    ) if "tokenizer" in notes else None
