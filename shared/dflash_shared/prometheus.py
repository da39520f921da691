"""Reads the counters that an inference server publishes at `/metrics`."""

from collections import Counter
from collections.abc import Container

from prometheus_client.parser import text_string_to_metric_families


def counter_totals(metrics: str, names: Container[str | None]) -> Counter[str]:
    """Sum each of these counters over its labels, since every data-parallel replica has its own."""
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name in names:
                totals[sample.name] += int(sample.value)
    return totals
