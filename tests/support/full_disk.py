"""A stand-in for a full disk."""

import resource
import sys
from contextlib import contextmanager
from unittest import mock


@contextmanager
def files_limited_to(size):
    """Make any write beyond that size fail. A module that is imported meanwhile would get its bytecode cut for good."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
