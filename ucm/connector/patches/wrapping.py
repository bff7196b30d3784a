"""Wraps a method of one object, and not of its class, so that no other engine is touched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ucm.connector.layout.groups import Unsupported


def expect(kind: type, name: str, parameters: tuple[str, ...]) -> None:
    """Raise Unsupported unless `kind` has this method, and its parameters begin with these."""
    method = getattr(kind, name, None)
    found = tuple(inspect.signature(method).parameters)[1:] if callable(method) else None
    if found is None or found[: len(parameters)] != parameters:
        expected = f"{kind.__name__}.{name}({', '.join(parameters)})"
        raise Unsupported(f"UCM does not support this vLLM: it has no {expected}")


def around(target: Any, name: str, parameters: tuple[str, ...], patch: Callable[..., Any]) -> None:
    """Replace the method `name` of `target` with `patch`.

    `patch` gets a function that makes the original call, and then the values of `parameters`, which
    name the method's first parameters.
    """
    expect(type(target), name, parameters)
    method = getattr(target, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        named = [*args[: len(parameters)], *map(kwargs.get, parameters[len(args) :])]
        return patch(lambda: method(*args, **kwargs), *named)

    setattr(target, name, wrapper)


def before(target: Any, name: str, parameters: tuple[str, ...], hook: Callable[..., Any]) -> None:
    """Call `hook` with the values of `parameters` before each call of the method."""

    def patch(call: Callable[[], Any], *named: Any) -> Any:
        hook(*named)
        return call()

    around(target, name, parameters, patch)


def after(target: Any, name: str, hook: Callable[[Any], Any]) -> None:
    """Call `hook` with the result after each call of the method."""

    def patch(call: Callable[[], Any]) -> Any:
        result = call()
        hook(result)
        return result

    around(target, name, (), patch)
