"""Reads the images that records hold or name, and decodes them to the pixels that an engine would get.

A dataset may be a stranger's. So a path must lie under the image root, and a URL must lead to a public address:
otherwise a record could have a private file, or a page of the cloud's metadata service, copied into an answer file.
"""

import base64
import io
import ipaddress
import os
import socket
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

import filetype
import urllib3

from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, reason

MAX_BYTES = 1 << 25  # of a record's images, which as data URLs must still fit a record of an answer file
MAX_PIXELS = 1 << 26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow would hand some others to Ghostscript
_FETCH_SECONDS = 30.0
_MAX_REDIRECTS = 5
# Where the APIs and `datasets` put an image, in order of preference. Anthropic's base64 is under `source.data`.
IMAGE_KEYS = ("bytes", "image_url", "image", "url", "path", "source", "data", "base64")


def reference_in(value: Any) -> Any:
    """Return the bytes, path or URL within a part or a cell, or None for a part that only marks an image's place."""
    while isinstance(value, dict):
        key = next((key for key in IMAGE_KEYS if value.get(key)), None)
        value = f"data:;base64,{value[key]}" if key in ("data", "base64") else value.get(key)
    return value


def read_image(settings: DataSettings, folder: Path | None, reference: Any) -> str:
    """Return an image as a data URL. `folder` is that of the record's file, if it is on this machine."""
    if not isinstance(reference, str | bytes):
        raise Unusable("an image that is not a path, a URL or bytes", "give one of those", f"{reference!r:.40}")
    try:
        if isinstance(reference, bytes):
            content = reference
        elif reference.startswith("data:"):
            content = bytes_of(reference)
        elif not reference.lower().startswith(("http://", "https://")):
            content = _read_file(reference, Path(settings.image_root) if settings.image_root else folder)
        elif settings.fetch_images:
            content = _fetch(reference)
        else:
            raise Unusable("an image URL", "download the images, or pass --fetch-images", f"{reference!a:.100}")
    except (OSError, ValueError, RuntimeError, urllib3.exceptions.HTTPError) as error:
        detail = f"{reference!a:.100}: {reason(error)}"
        raise Unusable("an image that cannot be read", "correct it or --image-root", detail) from None
    if len(content) > MAX_BYTES:
        raise Unusable(f"an image of over {MAX_BYTES >> 20} MiB", "scale it down", f"{reference[:100]!a}")
    return f"data:{filetype.guess_mime(content) or 'image/png'};base64,{base64.b64encode(content).decode()}"


def bytes_of(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise Unusable("an image that is not valid base64", "encode it again") from None


def require_pillow() -> None:
    if not find_spec("PIL"):
        raise DFlashError("the data has images; install 'dflash-offline[images]' to read them")


def decode(content: bytes) -> Any:
    """Return an RGB image of Pillow's, as vLLM makes it: upright by its EXIF, and white where it is transparent."""
    require_pillow()
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)  # this reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        upright = ImageOps.exif_transpose(image)
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        white = Image.new("RGB", upright.size, "white")
        white.paste(with_alpha := upright.convert("RGBA"), mask=with_alpha)
        return white
    except Image.DecompressionBombError:
        raise Unusable(f"an image of over {MAX_PIXELS:,} pixels", "scale it down") from None
    except Image.UnidentifiedImageError:
        raise Unusable("an image of an unknown format", f"give one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders raises kinds of its own
        raise Unusable("a broken image", "replace it", reason(error)) from None


def _read_file(name: str, root: Path | None) -> bytes:
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    if root is None:
        raise Unusable("an image path in data that is not local", "download the images, and give --image-root")
    path = (root / name).resolve()
    if not path.is_relative_to(root.resolve()):
        raise Unusable("an image outside --image-root", "give a folder that holds it", f"{name!a:.100}")
    if not os.path.isfile(path):  # a pipe would never end
        raise Unusable("a missing image", "correct its path or --image-root", f"{str(path)!a:.200}")
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _fetch(url: str) -> bytes:
    """Connect to the very address that was checked, since a second look-up of the name could give another."""
    deadline = time.monotonic() + _FETCH_SECONDS
    for _ in range(1 + _MAX_REDIRECTS):
        parsed = urllib3.util.parse_url(url)
        host = (parsed.host or "").strip("[]")
        options: dict[str, Any] = {"server_hostname": host} if parsed.scheme == "https" else {}
        with urllib3.PoolManager(timeout=_FETCH_SECONDS / 3, retries=False, **options) as manager:
            pool = manager.connection_from_host(public_address(host), parsed.port, parsed.scheme)
            request: dict[str, Any] = {"headers": {"Host": parsed.netloc}, "redirect": False, "preload_content": False}
            with pool.urlopen("GET", parsed.request_uri, **request) as response:
                if location := response.get_redirect_location():
                    url = urljoin(url, location)
                    continue
                if response.status != 200:
                    raise OSError(f"status {response.status}")
                content = bytearray()
                while len(content) <= MAX_BYTES and (piece := response.read1(1 << 16)):
                    content += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it takes over {_FETCH_SECONDS:g} seconds")
                return bytes(content)
    raise OSError("too many redirects")


def public_address(host: str) -> str:
    """Resolve a name, and refuse it if any of its addresses is not public."""
    addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    for address in addresses:
        # The reserved ranges of IPv6 and 6to4 can hold any IPv4 address.
        is_disguised = address.is_reserved or getattr(address, "sixtofour", None) or getattr(address, "ipv4_mapped", 0)
        if not address.is_global or address.is_multicast or is_disguised or getattr(address, "is_site_local", False):
            raise Unusable("an image URL with a private address", "download that image", f"{host!a:.100} is {address}")
    return str(addresses[0])
