"""Commit records. Files count only once a record lists them, and a record carries its own checksum."""

import json
import re
from typing import Any

import xxhash

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location

PLAN, COMPLETE = "plan", "complete"  # besides one for each shard
Stamps = dict[str, list[Any]]  # each file's size and checksum


class Damage(DFlashError):
    def __init__(self, location: Location, key: str) -> None:
        super().__init__(f"{location}/{key} is missing or damaged; to repair it, {repeat_command(location)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return DFlashError, self.args  # as it passes to another process


def repeat_command(part: Location) -> str:
    if re.search(r"appended.\d+$", str(part)):
        return "repeat the `dflash-extract run --append` that added that part"
    return "repeat the `dflash-extract` command that made the store"


def checksum(content: bytes) -> str:
    # Not CRC32C: over chunks that end in their own CRC32C, that depends on their lengths alone.
    return xxhash.xxh3_64_hexdigest(content)


def stamp(content: bytes) -> list[Any]:
    return [len(content), checksum(content)]


def tables_id(plan: Stamps) -> str:
    return checksum(" ".join(plan[key][1] for key in sorted(plan) if re.match("codec/.*/c/", key)).encode())


def shard_record(split: str, shard: int) -> str:
    return f"{split}-{shard:06d}"


def record_key(name: str) -> str:
    return f"commits/{name}.json"


def seal(body: dict[str, Any]) -> bytes:
    text = json.dumps(body, separators=(",", ":"), sort_keys=True)
    return f'{{"xxh3":"{checksum(text.encode())}","body":{text}}}'.encode()


def read_record(location: Location, name: str) -> dict[str, Any] | None:
    """None if it was never written."""
    content = location.read(record_key(name))
    if content is None:
        return None
    try:
        body = json.loads(content)["body"]
        if seal(body) == content and body["record"] == name:
            return body
    except (ValueError, LookupError, TypeError):
        pass
    raise Damage(location, record_key(name))


def committed(location: Location) -> set[str]:
    return {key.removesuffix(".json") for key in location.keys("commits/") if key.endswith(".json")}
