"""Puts a prepared graph on its device."""

from __future__ import annotations

from ipu_kit.runtime.backend import Backend
from ipu_kit.runtime.devices import announce, choose_device
from ipu_kit.runtime.intake import Request
from ipu_kit.runtime.launch import Launch
from ipu_kit.runtime.popart.backend import PopartBackend
from ipu_kit.runtime.poptorch.backend import PoptorchBackend
from ipu_kit.runtime.prepare import Prepared
from ipu_kit.runtime.session import Session


def open_session(prepared: Prepared, request: Request, launch: Launch) -> Session:
    device = choose_device(prepared.strategy, prepared.num_ipus, launch)
    announce(device)
    backend: Backend
    if device.module == "poptorch":
        backend = PoptorchBackend(prepared, request, device, launch)
    else:
        backend = PopartBackend(prepared, device, launch)
    return Session(prepared, backend, request.module, launch)
