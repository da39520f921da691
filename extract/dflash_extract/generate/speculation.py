"""Reports how well a vLLM server's drafter did during a job, from the change in the server's Prometheus counters."""

import threading
import time
from collections import Counter
from collections.abc import Callable

from dflash_shared.prometheus import counter_totals
from dflash_shared.terminal import note

_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_GENERATED = "vllm:generation_tokens_total"


class Speculation:
    """Measures from its creation until `report`. `read_metrics` returns the text of the server's metrics."""

    def __init__(self, read_metrics: Callable[[], str]) -> None:
        self._read_metrics = read_metrics
        self._before = _totals(read_metrics())
        self._began = time.monotonic()
        self._own_tokens = 0
        self._lock = threading.Lock()

    def count_own_tokens(self, tokens: int) -> None:
        """Count tokens that the server generated for us, by which those for others show."""
        with self._lock:
            self._own_tokens += tokens

    def report(self) -> None:
        """Print the acceptance length and the rate, if the server speculates."""
        if _DRAFTS not in self._before:
            return
        seconds = time.monotonic() - self._began
        change = _totals(self._read_metrics())
        change.subtract(self._before)
        generated = change[_GENERATED]
        if generated < self._own_tokens or change[_DRAFTS] < 0 or change[_ACCEPTED] < 0:
            note(
                "live acceptance is not known: the server's metrics miss some of this job's tokens, "
                "as they do after a restart or behind a load balancer"
            )
            return
        if not change[_DRAFTS]:
            note("live acceptance is not known: the server has a drafter, but drafted nothing")
            return

        acceptance_length = 1 + change[_ACCEPTED] / change[_DRAFTS]  # the target adds a token of its own to each draft
        note(
            f"live acceptance length {acceptance_length:.3f} over {change[_DRAFTS]:,} drafts, "
            f"at {generated / seconds:,.1f} tokens a second"
        )
        others = generated - self._own_tokens
        if others:
            note(f"warning: these figures count other traffic: {others:,} of {generated:,} tokens were not this job's")


def _totals(metrics: str) -> Counter[str]:
    try:
        return counter_totals(metrics, (_DRAFTS, _ACCEPTED, _GENERATED))
    except (ValueError, LookupError, OverflowError):  # some other page answers at that address
        return Counter()
