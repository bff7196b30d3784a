"""Reads the labels by which `ucm clear --label` can later erase all that a request has stored.

A request's labels are hashed into its keys, as its salt is. So it shares chunks only with requests
that have the same labels, and whoever saves one of its chunks puts the same labels into the header.
Without that, a document could stay behind in chunks that an unlabelled request had saved first.
"""

from typing import TYPE_CHECKING

from ucm.store.catalog import MAX_REQUEST_LABELS, request_label

if TYPE_CHECKING:
    from vllm.v1.request import Request

PARAMETER = "label"  # The entry in `kv_transfer_params`.
# The entry in `vllm_xargs`. A router for disaggregated prefill replaces `kv_transfer_params`, but
# passes this on to both engines.
EXTRA_ARGUMENT = "ucm_label"


def read_labels(request: "Request") -> list[str]:
    """Return the sorted digests of a request's labels. Raises ValueError if one is unusable."""
    extra_arguments = request.sampling_params and request.sampling_params.extra_args
    if not extra_arguments and not request.kv_transfer_params:
        return []
    labels = _listed(request.kv_transfer_params, PARAMETER)
    labels += _listed(extra_arguments, EXTRA_ARGUMENT)
    digests = {request_label(_as_text(label)) for label in labels}
    if len(digests) > MAX_REQUEST_LABELS:
        raise ValueError(f"it has more than {MAX_REQUEST_LABELS} labels")
    return sorted(digests)


def _listed(arguments: object, name: str) -> list[object]:
    """Return the entry `name` as a list, whether it holds one label, several or none."""
    value = arguments.get(name) if isinstance(arguments, dict) else None
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        return [value]
    if len(value) > MAX_REQUEST_LABELS:
        raise ValueError(f"it has more than {MAX_REQUEST_LABELS} labels")
    return list(value)


def _as_text(label: object) -> str:
    """A document's id may be a whole number, which some routers turn into a float."""
    # A larger float has lost digits, so it would not be the id that somebody erases later.
    if isinstance(label, float) and label.is_integer() and abs(label) < 2**53:
        label = int(label)
    if isinstance(label, bool) or not isinstance(label, str | int):
        raise ValueError("a label must be text or a whole number")
    return str(label)
