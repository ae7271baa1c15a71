"""How many batches one run takes, and which tensors it returns."""

from collections.abc import Iterable, Mapping

from popart._enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from popart._errors import popart_exception

_IDS = {member.name.lower(): member for member in AnchorReturnTypeId}


class AnchorReturnType:
    """Which of a tensor's values a run returns: "All", "Final", "Sum", or "EveryN" with a period.

    A tile set and an exchange strategy may follow. They have no effect on results.
    """

    def __init__(
        self,
        artString: str = "All",
        returnPeriod: int | TileSet | None = None,
        tileSet: TileSet | ExchangeStrategy = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        if artString.lower() not in _IDS:
            raise popart_exception(f"{artString!r} is not an anchor type. Choose All, Final, Sum or EveryN.")
        self._id = _IDS[artString.lower()]
        self._period = None if isinstance(returnPeriod, TileSet) else returnPeriod
        if (self._id == AnchorReturnTypeId.EveryN) != (self._period is not None):
            raise popart_exception("The anchor type EveryN takes a period, and no other does.")
        if self._period is not None and self._period < 1:
            raise popart_exception(f"An anchor's period must be at least 1, not {self._period}.")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._period is None:
            raise popart_exception(f"The anchor type {self._id.name} has no period.")
        return self._period

    def __repr__(self) -> str:
        return f"AnchorReturnType({self._id.name!r}{f', {self._period}' if self._period else ''})"


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int = 1,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if batchesPerStep < 1 or batchesPerStep != int(batchesPerStep):
            raise popart_exception(f"batchesPerStep must be a whole number from 1 up, not {batchesPerStep}.")
        if isinstance(anchorTensors, str):
            raise popart_exception(f"Anchors come in a list or a dict: write [{anchorTensors!r}].")
        self._batches = int(batchesPerStep)
        self._anchors = dict.fromkeys([*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType())
        if isinstance(anchorTensors, Mapping):
            self._anchors.update(anchorTensors)
        for name, kind in self._anchors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise popart_exception(f"An anchor is a tensor id with an AnchorReturnType, not {name!r}: {kind!r}.")
            if kind.id() == AnchorReturnTypeId.EveryN and self._batches % kind.rp():
                raise popart_exception(f"The period of {name!r}, {kind.rp()}, does not divide {self._batches} batches.")

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def art(self, tensorId: str) -> AnchorReturnType:
        if tensorId not in self._anchors:
            raise popart_exception(f"{tensorId!r} is not an anchor.")
        return self._anchors[tensorId]
