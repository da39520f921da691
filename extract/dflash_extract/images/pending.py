"""Keeps a part's images in its `pending_images/` while the target has yet to see them.

So every worker, on any node, finds an image by its hash, a URL is fetched once, and a file that changes after it was
tokenised does no harm. They are deleted before the part is complete: a finished store has no pixels.
"""

from dflash_extract.images.keys import image_hash
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import SPLITS
from dflash_shared.store.part import Part

FOLDER = "pending_images"


def key_of(value: int) -> str:
    return f"{FOLDER}/{value:015x}"


def lacks_any(part: Part) -> bool:
    present = {f"{FOLDER}/{name}" for name in part.location.keys(f"{FOLDER}/")}
    return any(key_of(value) not in present for split in SPLITS for value in part.images(split)["hash"].tolist())


def read_pending(part: Location, value: int) -> bytes:
    content = part.read(key_of(value))
    if content is None or image_hash(content) != value:
        part.delete(key_of(value))  # so that the next run copies it again
        raise DFlashError(f"{part}/{key_of(value)} is missing or damaged; repeat the command")
    return content
