"""The forms in which records hold images, the files that people have, and what a record must not reach."""

import base64
import io
import json
import os
import random
import socket
import struct
import subprocess
import sys
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

from dflash_extract.conversations.columns import parse_record
from dflash_extract.conversations.types import inline_image
from dflash_extract.images import files
from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import DataSettings
from support.helpers import chat, extract, write_rows
from support.mocks import serving
from support.pictures import encoded, picture, row

A, B = picture(0, (48, 32)), picture(1, (32, 32))
BASE64 = base64.b64encode(encoded(A)).decode()
SETTINGS = DataSettings(model="m", data=["d"])
FETCHING = DataSettings(model="m", data=["d"], fetch_images=True)


def asking(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "Art."}]} | columns


def refusal(*arguments, call=files.read_image):
    with pytest.raises(Unusable) as raised:
        call(*arguments)
    return raised.value.explained


def test_every_form_gives_the_same_document(vision_target, tmp_path, monkeypatch):
    for name, each in {"a.png": A, "b c.png": B}.items():
        each.save(tmp_path / name)
    text, second = {"type": "text", "text": "and"}, {"type": "image", "path": "b c.png"}
    turns = [{"from": "human", "value": "<image>and<image>"}, {"from": "gpt", "value": "Art."}]
    rows = [
        row([A, "and", B], "Art."),
        asking(
            {"type": "image_url", "image_url": "a.png"}, text, {"type": "image", "url": (tmp_path / "b c.png").as_uri()}
        ),
        asking({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}, text, second),
        asking({"type": "image", "image": str(tmp_path / "a.png")}, text, second),
        asking({"type": "image", "base64": BASE64}, text, second),
        asking(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, text, second
        ),
        asking({"type": "image", "text": None}, text, {"type": "image"}, images=["a.png", "b c.png"]),
        asking({"type": "image", "index": 1}, text, {"type": "image", "index": 0}, images=["b c.png", "a.png"]),
        {"conversations": turns, "images": ["a.png", "b c.png"]},
        {"prompt": "<image>and<image>", "completion": "Art.", "Images": json.dumps(["a.png", "b c.png"])},
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    columns = {
        "conversations": [turns],
        "images": [[{"bytes": encoded(A), "path": "gone.png"}, {"bytes": None, "path": "b c.png"}]],
    }
    table = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    with monkeypatch.context() as inside:
        inside.chdir(tmp_path)  # it reads the files that a table names
        table.to_parquet("rows.parquet")

    flags = {"model": vision_target("qwen3_5"), "data": tmp_path / "rows.*", "store": tmp_path / "s", "val_fraction": 0}
    facts = extract.json("run", dry_run=True, **flags)
    assert (facts["documents"], facts["images"], facts["remarks"]) == (11, 22, {})
    assert facts["stored_tokens"] == facts["tokens"] // 11 + 10  # a copy stores one token


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (asking({"type": "image"}), "the mark of an image without the image"),
        (chat("<image><image>", "a") | {"images": [encoded(A)]}, "without the image"),
        (chat("<image>", "a") | {"images": []}, "without the image"),
        (chat("q", "a") | {"images": [None, encoded(A)]}, "not a path, a URL or bytes"),
        (chat("q", "a") | {"images": [{"src": "a.png"}]}, "not a path, a URL or bytes"),
        (chat("q", "a") | {"images": [bytes(files.MAX_BYTES // 2)] * 3}, "over 32 MiB together"),
        (row("q", ["<think>", A, "</think>Art."]), "an image in an answer"),
        (asking({"type": "image"}, images=[encoded(A)] * 2), "an image without its mark"),
        (asking({"type": "video_url", "video_url": {"url": "a.mp4"}}), "video in a message; only text and images"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "audio in a message"),
        (chat("<video>", "a") | {"videos": ["a.mp4"]}, "a column of video"),
        ({"text": "A caption.", "image": "a.png"}, "images beside plain text"),
        (chat("q", "a") | {"image": 7}, "not a path, a URL or bytes"),
        (asking({"type": "image", "base64": "A"}), "not valid base64"),
        (asking({"type": "image", "url": "https://example.com/a.png"}), "--fetch-images"),
    ],
)
def test_what_cannot_be_used_is_named(record, words):
    assert words in refusal(record, SETTINGS, call=parse_record)


def test_marks_count_in_every_turn_but_the_answers():
    url = f"data:image/png;base64,{BASE64}"
    later = parse_record({"turns": ["Hello", "<image>What?"], "images": [encoded(A)]}, SETTINGS)
    assert (later.messages[0].content, later.follow_ups) == ("Hello", (inline_image(url) + "What?",))
    question, answer = parse_record(chat("q", "Use <image>.") | {"image": encoded(A)}, SETTINGS).messages
    assert (question.images, question.text, answer.content) == ([url], "q", "Use <image>.")
    assert parse_record(chat("<image>", "a"), SETTINGS).messages[0].content == "<image>"


def test_what_is_not_read_of_an_image_is_reported_or_ignored():
    warnings = []
    parse_record(
        asking({"type": "image", "base64": BASE64, "max_pixels": 9}, image="other.png"), SETTINGS, warnings.append
    )
    assert sorted(each.pattern for each in warnings) == ["image", "max_pixels"]
    ignoring = SETTINGS.model_copy(update={"ignore_columns": ["image"]})
    assert parse_record(chat("q", "a") | {"image": "python:3.11"}, ignoring).messages[0].content == "q"


def test_a_path_stays_under_the_root_whatever_its_links(tmp_path):
    (root := tmp_path / "data").mkdir()
    (tmp_path / "data-private").mkdir()
    for path in (root / "a.png", tmp_path / "data-private/b.png"):
        A.save(path)
    (root / "inside.png").symlink_to("a.png")
    (root / "outside.png").symlink_to(tmp_path / "data-private/b.png")
    (root / "folder").symlink_to(tmp_path / "data-private")
    (root / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to(root)
    os.mkfifo(root / "pipe")

    assert files.bytes_of(files.read_image(SETTINGS, tmp_path / "alias", "inside.png")) == encoded(A)
    private = tmp_path / "data-private/b.png"
    for name in ("outside.png", "folder/b.png", "../data-private/b.png", str(private), private.as_uri(), "../absent"):
        assert "outside --image-root" in refusal(SETTINGS, root, name)
    assert "a missing image" in refusal(SETTINGS, root, "pipe") and "a missing image" in refusal(
        SETTINGS, root, "b.png"
    )
    assert all("image" in refusal(SETTINGS, root, name) for name in ("loop", "a\0b", "x" * 5000, "\ud800"))
    assert "not local" in refusal(SETTINGS, None, str(root / "a.png"))
    assert files.read_image(SETTINGS.model_copy(update={"image_root": tmp_path}), root, "data/outside.png")


@pytest.fixture
def resolver(monkeypatch):
    """Names resolve by a table, and opening a socket fails the test."""
    table = {}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: [(0, 0, 0, "", (each, 0)) for each in table[host]])
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a connection was made"))
    return table


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1",
     "fe80::1", "fc00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::a00:1"],
)  # fmt: skip
def test_no_private_address_is_fetched_from(address, resolver):
    resolver |= {"private.test": [address], "both.test": ["93.184.216.34", address]}
    for url in ("http://private.test/a.png", "HTTPS://user@both.test:8443/a.png"):
        assert "a private address" in refusal(FETCHING, None, url)


def test_each_redirect_is_checked_and_the_checked_address_is_the_one_used(resolver, monkeypatch):
    resolver |= {"public.test": ["93.184.216.34"], "private.test": ["169.254.1.1"]}
    asked = []

    def urlopen(pool, method, path, headers, **_):
        asked.append((pool.host, headers["Host"], pool.conn_kw["server_hostname"], path))
        location = "/moved" if path == "/a.png" else "https://private.test/b.png"
        return files.urllib3.HTTPResponse(io.BytesIO(), {"Location": location}, 302)

    monkeypatch.setattr(files.urllib3.HTTPSConnectionPool, "urlopen", urlopen)
    assert "a private address ('private.test' is 169.254.1.1)" in refusal(FETCHING, None, "https://public.test/a.png")
    assert asked == [("93.184.216.34", "public.test", "public.test", path) for path in ("/a.png", "/moved")]


def test_a_url_is_fetched_within_limits(monkeypatch):
    pages = {"/a.png": (200, encoded(A)), "/huge.png": (200, bytes(files.MAX_BYTES + 1)), "/gone.png": (404, b"")}
    monkeypatch.setattr(files, "public_address", lambda host: "127.0.0.1")
    with serving(lambda method, path, body, headers: pages[path]) as url:
        assert files.read_image(FETCHING, None, f"{url}/a.png") == f"data:image/png;base64,{BASE64}"
        assert "over 32 MiB" in refusal(FETCHING, None, f"{url}/huge.png")
        assert "status 404" in refusal(FETCHING, None, f"{url}/gone.png")


def test_rotation_palettes_and_transparency_give_what_a_viewer_shows():
    def pixels(content):
        return np.asarray(files.decode(content)).astype(int)

    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned clockwise
    sideways = encoded(A.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(pixels(sideways) - np.asarray(A)).max() <= 4
    assert np.abs(pixels(encoded(A.convert("CMYK"), "JPEG", quality=100)) - np.asarray(A)).max() <= 4

    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([200, 0, 0, 0, 0, 200])
    assert pixels(encoded(palette)).tolist() == [[[200, 0, 0], [0, 0, 200]]]
    for kind in ("PNG", "GIF"):
        assert pixels(encoded(palette, kind, transparency=1)).tolist() == [[[200, 0, 0], [255, 255, 255]]]
    assert pixels(encoded(Image.new("RGBA", (1, 1), (0, 0, 255, 51)))).tolist() == [[[204, 204, 255]]]
    assert pixels(encoded(Image.new("LA", (1, 1), (0, 0)))).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("side", [9000, 10_000, 100_000])
@pytest.mark.filterwarnings("ignore:Image size")
def test_a_huge_image_is_refused_by_its_header(side):
    content = bytearray(encoded(A))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    assert "over 67,108,864 pixels" in refusal(bytes(content), call=files.decode)


def test_a_damaged_file_decodes_or_is_unusable():
    rng = random.Random(0)
    assert "unknown format" in refusal(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", call=files.decode)
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP"):
        content = encoded(A, kind)
        assert "image" in refusal(content[: len(content) // 2], call=files.decode)
        for _ in range(30):
            damaged = bytearray(content)
            damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            try:
                assert files.decode(bytes(damaged)).mode == "RGB"
            except Unusable as fault:
                assert "image" in fault.cause


def test_a_bad_image_costs_only_its_row(vision_target, tmp_path):
    rows = [row([A, "q"], "a"), row([picture(0, (2000, 4)), "q"], "a"), row([A, "<|image_pad|>"], "a")]
    rows += [chat("q", "a") | {"image": "gone.png"}, chat(inline_image("data:,AAAA"), "a")]
    facts = extract.json(
        "preview", model=vision_target("qwen3_5"), data=write_rows(tmp_path / "d.jsonl", rows), max_unusable=1
    )
    assert facts["documents"] == 1 and list(facts["unusable"]) == [
        "the target's processor refuses an image",
        "the chat template does not write one mark for each image",
        "a missing image",
        "an image of an unknown format",
    ]


@pytest.mark.slow
def test_text_needs_no_pillow_and_images_name_the_extra(vision_target, tmp_path):
    program = "import sys; sys.modules['PIL'] = None; from dflash_extract.cli import app; app()"

    def run(name, rows):
        flags = ["--model", vision_target("qwen3_5"), "--data", write_rows(tmp_path / f"{name}.jsonl", rows)]
        return subprocess.run(
            [sys.executable, "-c", program, "run", *flags, "--store", tmp_path / name], capture_output=True, text=True
        )

    assert run("text", [chat("q", "a")]).returncode == 0
    assert "install 'dflash-offline[images]'" in run("images", [row([A, "q"], "a")]).stderr.splitlines()[-1]
