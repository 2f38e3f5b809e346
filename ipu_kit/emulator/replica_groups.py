"""Which replicas share one value of a variable."""

from __future__ import annotations

from typing import Any, Sequence

from ipu_kit.emulator.bindings import bind_constructor, bound
from ipu_kit.emulator.enums import CommGroupType, VariableRetrievalMode
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.settings import CommGroup


@bound("VariableSettings")
class VariableSettings:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = bind_constructor("VariableSettings", args, kwargs)
        self._stride = arguments.get("stride")
        self._domain = arguments.get("sharedVariableDomain_") or CommGroup()
        self._size = arguments.get("groupSize", self._domain.replicaGroupSize)
        self._mode = arguments.get("retrievalMode_") or arguments.get(
            "mode", VariableRetrievalMode.OnePerGroup
        )
        self.verify()

    def verify(self) -> None:
        sized = self._domain.type in (CommGroupType.Consecutive, CommGroupType.Orthogonal)
        if self._stride == 0 or (self._size == 0 and (sized or self._stride)):
            raise popart_exception("A replica group needs a size and a stride of at least 1.")
        if self._mode is VariableRetrievalMode.AllReduceReplicas:
            raise popart_exception("PopART does not implement the retrieval mode AllReduceReplicas.")

    def isUsingCommGroup(self) -> bool:
        return self._stride is None

    def getSharedVariableDomain(self) -> CommGroup:
        if not self.isUsingCommGroup():
            raise popart_exception("These VariableSettings were made from a stride, not from a CommGroup.")
        return CommGroup(self._domain.type, self._size)

    def getCommGroupType(self) -> CommGroupType:
        return self._domain.type

    def getGroupSize(self) -> int:
        return self._size

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._mode

    def getRealGroupSize(self, replicas: int, /) -> int:
        if not self.isUsingCommGroup():
            return self._size
        return {CommGroupType.All: replicas, CommGroupType.Ungrouped: 1}.get(self._domain.type, self._size)

    def getGroupCount(self, replicas: int, /) -> int:
        return len(self.groups(replicas))

    def groups(self, replicas: int, /) -> list[list[int]]:
        size = self.getRealGroupSize(replicas)
        stride = self._stride or (replicas // size if self._domain.type is CommGroupType.Orthogonal else 1)
        if not stride or replicas % (size * stride):
            raise popart_exception(f"{replicas} replicas do not divide into groups of {size}.")
        blocks = range(0, replicas, size * stride)
        return [
            list(range(block + i, block + size * stride, stride)) for block in blocks for i in range(stride)
        ]

    def getGroupRepresentative(self, group: int) -> int:
        if not self.isUsingCommGroup():
            return self.groups(self._size * self._stride * (group + 1))[group][0]
        return group * {CommGroupType.All: 0, CommGroupType.Consecutive: self._size}.get(self._domain.type, 1)

    def numReplicasReturningVariable(self, replicas: int, /) -> int:
        return replicas if self._mode is VariableRetrievalMode.AllReplicas else self.getGroupCount(replicas)

    def shapeOnHost(self, shape: Sequence[int], replicas: int, /) -> list[int]:
        count = self.getGroupCount(replicas)
        return [count, *shape] if count > 1 else list(shape)

    def shapeOnReplica(self, shape: Sequence[int], replicas: int, name: str, /) -> list[int]:
        count = self.getGroupCount(replicas)
        if count > 1 and list(shape[:1]) != [count]:
            raise popart_exception(
                f"'{name}' has one value for each of {count} replica groups, so its shape must start with "
                f"{count}. It is {list(shape)}."
            )
        return list(shape[1:] if count > 1 else shape)
