"""An inference server for a session or a generator: the Open Inference Protocol and OpenAI's API over HTTP."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_kit.lazy import lazy_exports

if TYPE_CHECKING:
    from ipu_kit.serving.limits import Limits
    from ipu_kit.serving.server import Server

__all__ = ["Limits", "Server"]
__getattr__ = lazy_exports(__name__, {"Limits": "limits", "Server": "server"})
