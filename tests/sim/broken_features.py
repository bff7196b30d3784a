"""Faults in the scheduler's features. They may cost hits, but no request, block or lease."""

from ucm.connector.scheduler.observer import Observer

HOOKS = [name for name in vars(Observer) if not name.startswith("_")]


class FeatureFault(Exception):
    """The simulator lets UCM catch this one exception, where it makes all others end the test."""


class BrokenObserver(Observer):
    """Raises in each of its next `faults` calls, and adds stages that raise to each search."""

    def __init__(self, faults):
        self.faults = faults

    def searching(self, state, search):
        search.before.append(self._stage())
        search.after.append(self._stage())
        self._fail()

    def _stage(self):
        self._fail()
        yield from ()

    def _fail(self):
        if self.faults:
            self.faults -= 1
            raise FeatureFault


def _failing(default):
    def hook(self, *args, **kwargs):
        self._fail()
        return default(self, *args, **kwargs)

    return hook


for _name in HOOKS:
    if _name not in vars(BrokenObserver):
        setattr(BrokenObserver, _name, _failing(getattr(Observer, _name)))


def break_hook(observer, name, faults, after_its_work):
    """Have a hook of a real feature raise in its next `faults` calls."""
    hook = getattr(observer, name)

    def broken(*args, **kwargs):
        nonlocal faults
        if not faults:
            return hook(*args, **kwargs)
        faults -= 1
        if after_its_work:
            hook(*args, **kwargs)
        raise FeatureFault

    setattr(observer, name, broken)


def break_features(sim):
    """Add an observer that raises, and make one hook of each real feature raise for a while."""
    choose = sim.random.choice
    for scheduler in sim._schedulers():
        for observer in scheduler.observers.of_kind(Observer):
            own = [name for name in HOOKS if name in vars(type(observer))]
            if own:
                break_hook(observer, choose(own), choose([1, 20]), choose([False, True]))
        if not scheduler.observers.of_kind(BrokenObserver):
            scheduler.observers.add(BrokenObserver(0))
        (broken,) = scheduler.observers.of_kind(BrokenObserver)
        broken.faults = choose([1, 50])
