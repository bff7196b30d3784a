"""Wraps a method of one object, and not of its class, so that no other engine is touched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ucm.connector.layout.groups import Unsupported


def expect(kind: type, name: str, parameters: tuple[str, ...]) -> None:
    """Stop start-up unless the method's parameters begin with these."""
    method = getattr(kind, name, None)
    found = tuple(inspect.signature(method).parameters)[1:] if callable(method) else None
    if found is None or found[: len(parameters)] != parameters:
        expected = f"{kind.__name__}.{name}({', '.join(parameters)})"
        raise Unsupported(f"UCM does not support this vLLM: it has no {expected}")


def around(target: Any, name: str, parameters: tuple[str, ...], patch: Callable[..., Any]) -> None:
    """`patch` gets a function that makes the original call, and the named arguments."""
    expect(type(target), name, parameters)
    method = getattr(target, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        named = [*args[: len(parameters)], *map(kwargs.get, parameters[len(args) :])]
        return patch(lambda: method(*args, **kwargs), *named)

    setattr(target, name, wrapper)


def before(target: Any, name: str, parameters: tuple[str, ...], hook: Callable[..., Any]) -> None:
    def patch(call: Callable[[], Any], *named: Any) -> Any:
        hook(*named)
        return call()

    around(target, name, parameters, patch)


def after(target: Any, name: str, hook: Callable[[Any], Any]) -> None:
    """`hook` gets the result."""

    def patch(call: Callable[[], Any]) -> Any:
        hook(result := call())
        return result

    around(target, name, (), patch)
