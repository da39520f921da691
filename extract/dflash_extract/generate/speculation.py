"""Reports how well a vLLM server's drafter did during a job, from the change in the server's Prometheus counters."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_extract.generate.connection import Connection
from dflash_shared.prometheus import counter_totals
from dflash_shared.terminal import note

_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_GENERATED = "vllm:generation_tokens_total"


@contextmanager
def reporting_speculation(connection: Connection) -> Iterator[None]:
    """Print the acceptance length and the rate during the block, if the server speculates."""
    before = _totals(connection)
    began = time.monotonic()
    yield
    if _DRAFTS not in before:
        return
    seconds = time.monotonic() - began
    after = _totals(connection)
    drafts, accepted, generated = (after[name] - before[name] for name in (_DRAFTS, _ACCEPTED, _GENERATED))
    others = generated - connection.generated_tokens
    if min(drafts, accepted, others) < 0:
        note(
            "live acceptance is not known: the server's metrics miss some of this job's tokens, "
            "as they do after a restart or behind a load balancer"
        )
    elif not drafts:
        note("live acceptance is not known: the server has a drafter, but drafted nothing")
    else:
        length = 1 + accepted / drafts  # the target adds a token of its own to each draft
        note(
            f"live acceptance length {length:.3f} over {drafts:,} drafts, at {generated / seconds:,.1f} tokens a second"
        )
        if others:
            note(f"warning: these figures count other traffic: {others:,} of {generated:,} tokens were not this job's")


def _totals(connection: Connection) -> Counter[str]:
    try:
        return counter_totals(connection.metrics(), (_DRAFTS, _ACCEPTED, _GENERATED))
    except (ValueError, LookupError, OverflowError):  # some other page answers at that address
        return Counter()
