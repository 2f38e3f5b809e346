"""sentence-transformers' files in a model's folder, which say how its states become an embedding."""

from __future__ import annotations

import json
import logging
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipu_kit.job.hugging_face import saved_file
from ipu_kit.job.schema import Model
from ipu_kit.job.user_code import blamed_on

_log = logging.getLogger(__name__)
_MODES = {"mean": "mean", "max": "max", "cls": "cls", "lasttoken": "last"}
_PLAIN_MODULES = {"Transformer", "Pooling", "Normalize"}


@dataclass(frozen=True)
class SentenceEncoder:
    pooling: str | None  # None if pooling alone does not make this model's embeddings
    max_length: int | None


def read_sentence_encoder(section: Model) -> SentenceEncoder | None:
    """None for a model that sentence-transformers did not save."""

    def read(name: str) -> Any:
        path = saved_file(section, name)
        return json.loads(Path(path).read_bytes()) if path else {}

    with blamed_on(f"model.hf: reading the sentence-transformers files of {section.hf!r}"):
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
        if "Pooling" not in folders:
            return None
        modes = _modes(read(posixpath.join(folders["Pooling"], "config.json")))
        length = read("sentence_bert_config.json").get("max_seq_length")
    others = [*sorted(folders.keys() - _PLAIN_MODULES), *(mode for mode in modes if mode not in _MODES)]
    if others or len(modes) != 1:
        _log.warning(
            "the model's embeddings need sentence-transformers' %s, so none are served; compute them in a "
            "factory's model, as the output sentence_embedding",
            " and ".join(others or modes) or "pooling",
        )
        return SentenceEncoder(None, length)
    return SentenceEncoder(_MODES[modes[0]], length)


def _modes(config: dict[str, Any]) -> list[str]:
    """Older releases have a switch for each, such as pooling_mode_mean_tokens."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    switches = (key for key, is_on in config.items() if is_on and key.startswith("pooling_mode_"))
    return [key[len("pooling_mode_") :].partition("_token")[0] for key in switches]
