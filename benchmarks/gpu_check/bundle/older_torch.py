"""Gives torch 2.11 the two things of torch 2.14 that vLLM needs. A newer torch is left as it is."""

import inspect
import operator
from typing import Any

import torch
from torch.fx.passes import split_module as splitting

_split_module = splitting.split_module


def complete() -> None:
    """Add whichever of the two this torch lacks."""
    if not hasattr(torch.accelerator, "empty_host_cache"):
        vars(torch.accelerator)["empty_host_cache"] = torch._C._host_emptyCache
    if "tuple_return" not in inspect.signature(splitting.split_module).parameters:
        splitting.split_module = _split_with_tuples


def _split_with_tuples(*arguments: Any, tuple_return: bool = False, **options: Any) -> Any:
    """Split a module. With `tuple_return`, every submodule returns a tuple, even of one value."""
    parent = _split_module(*arguments, **options)
    if not tuple_return:
        return parent
    for node in list(parent.graph.nodes):
        if node.op == "call_module" and _wrap_single_result(getattr(parent, node.target)):
            users = list(node.users)
            with parent.graph.inserting_after(node):
                unwrapped = parent.graph.call_function(operator.getitem, (node, 0))
            for user in users:
                user.replace_input_with(node, unwrapped)
    parent.recompile()
    return parent


def _wrap_single_result(submodule: Any) -> bool:
    """Make a submodule return its one value in a tuple. Returns False if it needs no change."""
    output = submodule.graph.output_node()
    (result,) = output.args
    if not isinstance(result, torch.fx.Node):
        return False
    output.update_arg(0, (result,))
    submodule.recompile()
    return True
