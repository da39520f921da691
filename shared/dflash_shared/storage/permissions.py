"""File permissions, which keep outputs no more readable than their inputs.

A command calls `restrict` on its output before it writes there, which closes it to the group or to other users if an
input is closed to them. What is written below a folder then follows that folder's mode, so worker processes need no
state. The umask is never changed, because that would also make a shared Hub cache private.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dflash_shared.errors import accessing


def restrict(output: object, inputs: Iterable[object], *, is_folder: bool = False) -> None:
    """Close a file or folder to those who cannot read all the inputs, and create it if that is needed to do so.

    Each place is given as anything whose `str` is its path. A remote output has no mode, and is left alone.
    """
    if str(output).startswith(("s3://", "hf://")):
        return
    with accessing("restrict access to", output):
        path = _resolved(output)
        mode = allowed_mode(path, inputs)
        if mode == 0o777 or (path.is_dir() and not is_folder):  # the write that follows refuses such a folder
            return
        if is_folder:
            path.mkdir(mode, parents=True, exist_ok=True)
        elif not path.exists():
            path.touch(mode & 0o666)
        if path.stat().st_mode & 0o777 & ~mode:
            for each in (path, *path.rglob("*")):
                with suppress(FileNotFoundError):  # another job's temporary file
                    before = each.lstat().st_mode
                    if stat.S_ISREG(before) or stat.S_ISDIR(before):  # never a link or a device, such as /dev/null
                        each.chmod(stat.S_IMODE(before) & (mode | ~0o777))


def make_subfolder(folder: Path) -> None:
    """Create a folder and any missing parents, each closed to those who cannot enter the one above."""
    if not folder.is_dir():
        make_subfolder(folder.parent)
        folder.mkdir(inherited_mode(folder.parent), exist_ok=True)


def allowed_mode(output: Path, inputs: Iterable[object]) -> int:
    """Return 0o777 without the bits of each class of users that cannot read some input. Absent inputs do not count."""
    nearest = next(each for each in (output, *output.parents) if each.exists())
    group = output.stat().st_gid if nearest == output else _group_in(nearest.stat())  # which it has, or will get
    mode = 0o777
    for each in inputs:
        if str(each).startswith(("s3://", "hf://")):  # this machine's other users need not have the credentials
            return 0o700
        path = _resolved(each)
        if not path.exists():
            continue
        # A folder that is above both protects both.
        for gate in (path, *set(path.parents).difference(output.parents)):
            status = gate.stat()
            granted = status.st_mode & (0o044 if gate == path else 0o011)  # to read it, or to pass through it
            if not granted & stat.S_IRWXO:
                mode &= ~stat.S_IRWXO if status.st_gid == group else stat.S_IRWXU
            if not granted & stat.S_IRWXG:
                mode &= ~stat.S_IRWXG
    return mode


def inherited_mode(folder: Path) -> int:
    """Return 0o777 without the bits of each class of users that cannot enter the folder."""
    status = folder.stat()
    if status.st_mode & stat.S_IXOTH:
        return 0o777
    if not status.st_mode & stat.S_IXGRP:
        return 0o700
    return 0o770 if status.st_gid == _group_in(status) else 0o777  # the folder's group may read only as "others"


def _group_in(folder: os.stat_result) -> int:
    return folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()


def _resolved(place: object) -> Path:
    return Path(os.path.realpath(os.path.expanduser(str(place))))
