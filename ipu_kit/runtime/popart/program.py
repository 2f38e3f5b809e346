"""All that a PopART session is made from, besides the model file and the device. It loads no torch.

It is plain JSON, so that a child process can compile exactly what the parent will load.
"""

from __future__ import annotations

import ctypes
import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ipu_kit.errors import ConfigError
from ipu_kit.optim.popart_optimizer import make_popart_optimizer
from ipu_kit.strategy.session_options import make_session_options


@dataclass(frozen=True)
class Program:
    anchors: list[str]
    batches_per_step: int
    loss: str | None
    optimizer: dict[str, Any] | None
    options: dict[str, Any]
    patterns: dict[str, bool]
    libraries: list[str]  # shared objects with custom operators
    under_poprun: bool = False

    def open(self, popart: ModuleType, model: Path, device: Any, cache: Path | None) -> Any:
        """A session that is not yet compiled."""
        for library in self.libraries:
            try:
                ctypes.CDLL(library)
            except OSError as error:
                raise ConfigError(f"The custom operator library cannot be loaded: {error}") from error
        caching = {"enableEngineCaching": cache is not None, **({"cachePath": str(cache)} if cache else {})}
        options = make_session_options(popart, {**self.options, **caching})
        if self.under_poprun:
            importlib.import_module("popdist.popart").configureSessionOptions(options)
        patterns = popart.Patterns()
        for name, enabled in self.patterns.items():
            patterns.enablePattern(name, enabled)
        anchors = {name: popart.AnchorReturnType("All") for name in self.anchors}
        arguments = {
            "fnModel": str(model),
            "dataFlow": popart.DataFlow(self.batches_per_step, anchors),
            "deviceInfo": device,
            "patterns": patterns,
            "userOptions": options,
        }
        if self.optimizer is None:
            return popart.InferenceSession(**arguments)
        optimizer = make_popart_optimizer(popart, self.optimizer)
        return popart.TrainingSession(loss=self.loss, optimizer=optimizer, **arguments)
