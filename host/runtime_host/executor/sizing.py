"""Divides a Device's free memory between the state spaces."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runtime_host.spec import PAGE_TOKENS, SPARE_SEQUENCES, Device, LoadError, Options, StateSpace, habits_of, pages_for

from .tails import is_tail, least_pages


class Sizes(NamedTuple):
    lanes: int
    pages: int
    page_bytes: int
    """Of the paged spaces together."""
    by_space: Mapping[StateSpace, int]


def divide(
    device: Device, spaces: Sequence[StateSpace], options: Options, lanes: int, rows: int, context: int
) -> Sizes:
    """Tails get up to half of the share. Where that is too little, there are fewer lanes than the default."""
    free, tails = device.free_bytes(), [space for space in spaces if is_tail(space)]
    page_bytes = sum(device.page_bytes(space) for space in spaces if space not in tails)
    budget = free * habits_of(device).pool_share
    share = budget / (2 if page_bytes else 1)

    def least_bytes(lanes: int) -> int:
        return sum(least_pages(space, lanes + SPARE_SEQUENCES, rows) * device.page_bytes(space) for space in tails)

    while lanes > 1 and not options.max_lanes and least_bytes(lanes) > share:
        lanes -= 1
    if (least := least_bytes(lanes)) > free:
        raise LoadError(
            f"The state of {lanes} lanes needs {least >> 20} MiB, and {free >> 20} MiB are free. "
            "Lower --max-lanes, or try --quantize q8_0."
        )
    factor = min(max(share / (least or 1), 1), 2)  # The rest is for cached boundaries.
    sizes = {space: int(least_pages(space, lanes + SPARE_SEQUENCES, rows) * factor) for space in tails}
    wanted = max(share, budget - least * factor) // (page_bytes or 1)
    pages = _pool_size(
        options, min(lanes * pages_for(context), int(wanted)), int(free - least * factor) // (page_bytes or 1)
    )
    return Sizes(lanes, pages, page_bytes, {space: sizes.get(space, pages) for space in spaces})


def _pool_size(options: Options, default: int, fitting: int) -> int:
    """In pages. A context that the user asked for is never shortened; the model's own may be."""
    least = pages_for(options.context or 1)
    pages = pages_for(options.kv_tokens) if options.kv_tokens else max(least, default)
    if pages < least:
        raise LoadError(f"--kv-tokens {options.kv_tokens} cannot hold one request of --context {options.context}.")
    if pages > fitting:
        raise LoadError(
            f"The KV pool needs {pages * PAGE_TOKENS} tokens, and free memory holds {fitting * PAGE_TOKENS}. "
            "Lower --context or --kv-tokens, or try --quantize q8_0."
        )
    return pages
