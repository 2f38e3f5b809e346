"""How many batches a step has, and which tensors come back from it."""

from __future__ import annotations

from typing import Any

from ipu_kit.emulator.bindings import bind_constructor, bound, convert
from ipu_kit.emulator.enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet
from ipu_kit.emulator.exceptions import popart_exception

_RETURN_TYPES = {member.name.lower(): member for member in AnchorReturnTypeId}


@bound("AnchorReturnType")
class AnchorReturnType:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = bind_constructor("AnchorReturnType", args, kwargs)
        name, period = self._arguments["anchorReturnTypeString"], self._arguments.get("returnPeriod")
        if name.lower() not in _RETURN_TYPES:
            raise popart_exception(f"'{name}' is not an anchor return type. Use All, Final, Sum or EveryN.")
        self._id = _RETURN_TYPES[name.lower()]
        if (self._id is AnchorReturnTypeId.EveryN) != (period is not None):
            raise popart_exception("EveryN needs a return period, and the other return types take none.")
        if period is not None and period < 1:
            raise popart_exception(f"An anchor's return period must be at least 1, not {period}.")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._id is not AnchorReturnTypeId.EveryN:
            raise popart_exception("Only an EveryN anchor has a return period.")
        return self._arguments["returnPeriod"]

    def tileSet(self) -> TileSet:
        return self._arguments["tileSet"]

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._arguments["exchangeStrategy"]

    def __repr__(self) -> str:
        return f"AnchorReturnType({self._arguments})"


@bound("DataFlow")
class DataFlow:
    def __init__(
        self,
        batchesPerStep: int,
        anchorIds: Any = None,
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorTensors: dict[str, AnchorReturnType] | None = None,
    ) -> None:
        anchors = anchorIds if anchorTensors is None else anchorTensors
        if anchorTensors is None and not isinstance(anchors, dict):
            names = convert(anchors, "std::vector<TensorId>")
            anchors = dict.fromkeys(names, anchorReturnType or AnchorReturnType("All"))
        elif anchorReturnType is not None:
            raise TypeError("DataFlow takes anchorReturnType only with a list of anchors")
        self._anchors = dict(sorted(convert(anchors, "std::map<TensorId, AnchorReturnType>").items()))
        self._batches = convert(batchesPerStep, "int")
        if self._batches < 1:
            raise popart_exception(f"batchesPerStep must be at least 1, not {self._batches}.")
        for name, return_type in self._anchors.items():
            if return_type.id() is AnchorReturnTypeId.EveryN and self._batches % return_type.rp():
                raise popart_exception(
                    f"The return period of '{name}', {return_type.rp()}, must divide batchesPerStep, "
                    f"{self._batches}."
                )

    def batchesPerStep(self) -> int:
        return self._batches

    def setBatchesPerStep(self, batches: int, /) -> None:
        self._batches = convert(batches, "int")

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, name: str, /) -> bool:
        return name in self._anchors

    def art(self, name: str, /) -> AnchorReturnType:
        if name not in self._anchors:
            raise popart_exception(f"'{name}' is not an anchor.")
        return self._anchors[name]

    def __repr__(self) -> str:
        return f"DataFlow({self._batches}, {self._anchors})"


@bound("InputSettings")
class InputSettings:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = bind_constructor("InputSettings", args, kwargs)

    def tileSet(self) -> TileSet:
        return self._arguments.get("tileSet", TileSet.Compute)

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._arguments.get("exchangeStrategy", ExchangeStrategy.JustInTime)

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        # The keyword is misspelt in PopART.
        return self._arguments.get("relicatedStreamMode", ReplicatedStreamMode.Replicate)
