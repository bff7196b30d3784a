"""Adds up the traffic that engines report, in bounded memory."""

from ucm.store.accounts import OTHERS, Traffic


class TrafficSums:
    """Each name's traffic. With more than `limit` names, the smallest quarter joins `OTHERS`."""

    def __init__(self, limit: int) -> None:
        self.by_name: dict[str, Traffic] = {}
        self._limit = limit

    def add(self, name: str, traffic: Traffic) -> None:
        if name not in self.by_name and len(self.by_name) >= self._limit:
            self._merge_smallest()
        self.by_name.setdefault(name, Traffic()).add(traffic)

    def _merge_smallest(self) -> None:
        sums = self.by_name
        others = sums.pop(OTHERS, Traffic())
        by_size = sorted(sums, key=lambda name: sums[name].asked_tokens)
        for name in by_size[: self._limit // 4]:
            others.add(sums.pop(name))
        sums[OTHERS] = others
