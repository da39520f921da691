import os
import stat

import pytest

from dflash_shared.storage.location import Location
from dflash_shared.storage.permissions import restrict

pytestmark = pytest.mark.usefixtures("usual_umask")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o755, 0o644, 0o755), (0o755, 0o400, 0o700), (0o755, 0o640, 0o750), (0o700, 0o644, 0o700), (0o711, 0o444, 0o755)],
)
def test_an_output_and_all_below_it_follow_the_input_and_its_folder(tmp_path, folder, file, expected):
    (tmp_path / "in").mkdir(folder)
    (tmp_path / "in/data").touch(file)
    (tmp_path / "link").symlink_to("in/data")
    restrict(tmp_path / "out", [tmp_path / "link", tmp_path / "absent"], is_folder=True)
    Location(tmp_path / "out").write("a/b/c", b"")
    assert [mode_of(tmp_path / name) for name in ("out", "out/a", "out/a/b/c")] == [expected] * 2 + [expected & 0o666]


def test_another_group_gets_nothing_and_s3_is_private(tmp_path, monkeypatch):
    (tmp_path / "data").touch(0o640)
    monkeypatch.setattr(os, "getegid", lambda: (tmp_path / "data").stat().st_gid + 1)
    for name, source in (("a", tmp_path / "data"), ("b", "s3://bucket/store")):
        restrict(tmp_path / name, [source])
        assert mode_of(tmp_path / name) == 0o600


def test_what_exists_is_restricted_but_not_through_links_and_not_a_pipe(tmp_path):
    Location(tmp_path / "out").write("a/b", b"")
    (tmp_path / "elsewhere").touch()
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(tmp_path / "pipe")
    restrict(tmp_path / "out", ["s3://bucket/store"], is_folder=True)
    restrict(tmp_path / "pipe", ["s3://bucket/store"])
    assert [mode_of(tmp_path / name) for name in ("out", "out/a/b", "elsewhere", "pipe")] == [
        0o700,
        0o600,
        0o644,
        0o644,
    ]


def test_a_folder_that_is_given_for_a_file_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    restrict(tmp_path / "mine", ["s3://bucket/store"])
    assert mode_of(tmp_path / "mine") == 0o755


def test_a_replaced_file_keeps_a_stricter_mode(tmp_path):
    Location(tmp_path / "out").write("a", b"")
    (tmp_path / "out/a").chmod(0o600)
    Location(tmp_path / "out").write("a", b"new")
    assert mode_of(tmp_path / "out/a") == 0o600
