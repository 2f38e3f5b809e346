"""Devices. All compute alike; they differ in what PopART allows on each kind."""

from __future__ import annotations

import weakref
from typing import Any, Callable, ClassVar, Protocol

from ipu_kit.emulator.bindings import bound, convert
from ipu_kit.emulator.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception, poplar_exception

_TILES = {"ipu1": 1216, "ipu2": 1472, "ipu21": 1472}
_IPU_MODEL_TILES = 4
_WORKERS_PER_TILE = 6
_SYNC_PATTERNS = {member.name[0].lower() + member.name[1:]: member for member in SyncPattern}


def syncPatternFromString(name: str, /) -> SyncPattern:
    if name not in _SYNC_PATTERNS:
        raise popart_exception(f"'{name}' is not a sync pattern. Choose from {', '.join(_SYNC_PATTERNS)}.")
    return _SYNC_PATTERNS[name]


def syncPatternToString(pattern: SyncPattern, /) -> str:
    return next(name for name, member in _SYNC_PATTERNS.items() if member is convert(pattern, "SyncPattern"))


class Resident(Protocol):
    """A session's state on a device."""

    def forget(self) -> None: ...


@bound("DeviceInfo")
class DeviceInfo:
    """Holds one session's engine at a time. An emulated IPU forgets that session's state when it is detached."""

    def __init__(
        self,
        kind: DeviceType,
        ipus: int,
        tiles: int,
        version: str,
        connection: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> None:
        self._kind, self._connection = kind, connection
        self._target = (ipus, tiles, version)
        self._attached = False
        self._last_loaded: Callable[[], Resident | None] = lambda: (
            None
        )  # weak: a device may outlive a session
        self._wiped = False  # by a detach, since the last load

    type: Any = property(lambda self: self._kind)
    connectionType: Any = property(lambda self: self._connection)
    numIpus: Any = property(lambda self: self._target[0])
    tilesPerIPU: Any = property(lambda self: self._target[1])
    tilesPerIpu: Any = tilesPerIPU
    ipuVersion: Any = property(lambda self: self._target[2])
    isAttached: Any = property(lambda self: self._attached)
    numWorkerContexts: Any = property(lambda self: 1 if self._kind is DeviceType.Cpu else _WORKERS_PER_TILE)
    version: Any = property(
        lambda self: self.ipuVersion if self._kind is DeviceType.IpuModel else "<emulated>"
    )
    driverIds: Any = property(lambda self: list(range(self.numIpus)))
    id: Any = property(lambda self: self.numIpus.bit_length() - 1 if self._kind is DeviceType.Ipu else 0)

    def attach(self) -> bool:
        self._refuse_offline("attached")
        self._attached = True
        return True

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def detach(self) -> None:
        self._refuse_offline("detached")
        self._attached = False
        if self._kind is DeviceType.Ipu:
            self._wipe()

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"emulated {self._kind.name} device with {self.numIpus} x {self.ipuVersion}"

    def _refuse_offline(self, action: str) -> None:
        if self._kind is DeviceType.OfflineIpu:
            raise popart_exception(f"An offline device only compiles. It cannot be {action}.")

    def _wipe(self) -> None:
        resident = self._last_loaded()
        if resident is not None:
            resident.forget()
        self._wiped = True

    def _load(self, resident: Resident) -> None:
        if self._last_loaded() is not resident:
            self._wipe()
        self._last_loaded, self._wiped = weakref.ref(resident), False


def is_ipu_target(device: DeviceInfo) -> bool:
    """Whether programs for `device` are compiled for hardware."""
    return device.type in (DeviceType.Ipu, DeviceType.OfflineIpu)


@bound("DeviceManager")
class DeviceManager:
    """Emulated hardware never runs out: each request gets new IPUs. The device with id n has 2**n."""

    _instance: ClassVar[DeviceManager | None] = None
    _taken_by_id: ClassVar[weakref.WeakValueDictionary[int, DeviceInfo]] = weakref.WeakValueDictionary()

    def __new__(cls) -> DeviceManager:
        cls._instance = cls._instance or super().__new__(cls)
        return cls._instance

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        convert(pattern, "SyncPattern")
        ipus, tiles = convert(numIpus, "int"), convert(tilesPerIPU, "int") or _TILES["ipu2"]
        if convert(deviceType, "DeviceType") is not DeviceType.Ipu or not _is_power_of_two(ipus):
            return []
        return [
            DeviceInfo(DeviceType.Ipu, ipus, tiles, "ipu2", convert(connectionType, "DeviceConnectionType"))
        ]

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        convert(selectionCriterion, "DeviceSelectionCriterion")
        if connectionType is DeviceConnectionType.Never:
            raise popart_exception("Hardware cannot have connection type Never. Use createOfflineIPUDevice.")
        devices = self.enumerateDevices(pattern, numIpus, DeviceType.Ipu, connectionType, tilesPerIpu)
        if not devices:
            raise popart_exception(f"IPUs are acquired in powers of two, and {numIpus} is not one.")
        if connectionType is DeviceConnectionType.Always:
            devices[0].attach()
        return devices[0]

    tryAcquireAvailableDevice = acquireAvailableDevice

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        if convert(id, "int") not in range(31):
            raise poplar_exception(f"There is no device with id {id}.")
        holder = self._taken_by_id.get(id)
        if holder is not None and holder.isAttached and connectionType is DeviceConnectionType.Always:
            return None
        device = self._taken_by_id[id] = self.acquireAvailableDevice(2**id, 0, pattern, connectionType)
        return device

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        device = self.tryAcquireDeviceById(id, pattern, connectionType)
        if device is None:
            raise popart_exception(f"The device with id {id} is attached already.")
        return device

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        convert(attachTimeout, "unsigned")

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, 1, 1, "cpu")

    def createIpuModelDevice(self, options: dict[str, Any], /) -> DeviceInfo:
        ipus, version = _read_options(options, {"ipuVersion", "compileIPUCode"})
        tiles = _model_tiles(options, version)
        return DeviceInfo(DeviceType.IpuModel, ipus, tiles, version)

    def createSimDevice(self, options: dict[str, Any], /) -> DeviceInfo:
        ipus, version = _read_options(options, set())
        return DeviceInfo(DeviceType.Sim, ipus, _model_tiles(options, version), version)

    def createOfflineIPUDevice(self, opts: dict[str, Any]) -> DeviceInfo:
        ipus, version = _read_options(opts, {"ipuVersion", "syncPattern", "gatewayMode"})
        syncPatternFromString(str(opts.get("syncPattern", "full")))
        return _offline(ipus, _TILES[version], version)

    def createOfflineIpuFromDeviceInfo(self, device: DeviceInfo, /) -> DeviceInfo:
        if not isinstance(device, DeviceInfo):
            raise TypeError(f"expected a DeviceInfo, got {device!r}")
        return _offline(*device._target)

    def createOfflineIpuFromSystemString(self, system: str, ipus: int, /) -> DeviceInfo:
        if system not in _TILES:
            raise NotEmulatedError(f"The system '{system}'")
        return _offline(convert(ipus, "unsigned"), _TILES[system], system)


def _offline(ipus: int, tiles: int, version: str) -> DeviceInfo:
    return DeviceInfo(DeviceType.OfflineIpu, ipus, tiles, version, DeviceConnectionType.Never)


def _is_power_of_two(number: int) -> bool:
    return number > 0 and not number & (number - 1)


def _read_options(options: dict[str, Any], extra_keys: set[str]) -> tuple[int, str]:
    if not isinstance(options, dict):
        raise TypeError(f"expected a dict of device options, got {options!r}")
    known = {"numIPUs", "tilesPerIPU", *extra_keys}
    for key in options.keys() - known:
        raise popart_exception(f"'{key}' is not an option of this device. Choose from {sorted(known)}.")
    version = str(options.get("ipuVersion", "ipu2"))
    if version not in _TILES:
        raise poplar_exception(f"'{version}' is not an IPU version. Choose from {', '.join(_TILES)}.")
    ipus = int(str(options.get("numIPUs", 1)))
    if ipus < 1:
        raise poplar_exception(f"numIPUs must be at least 1, not {ipus}.")
    return ipus, version


def _model_tiles(options: dict[str, Any], version: str) -> int:
    """0 asks for all the tiles of a real IPU."""
    return int(str(options.get("tilesPerIPU", _IPU_MODEL_TILES))) or _TILES[version]
