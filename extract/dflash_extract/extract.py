"""`dflash-extract run`, top to bottom: check the request, plan the store, fill the shards that it lacks."""

import torch

from dflash_extract.planning import create_store
from dflash_extract.request import Request
from dflash_extract.settings import ExtractSettings
from dflash_extract.shards import compute_shard
from dflash_extract.target import Target
from dflash_extract.writer import StoreWriter
from dflash_shared.errors import DFlashError
from dflash_shared.files import sole_writer
from dflash_shared.store import layout
from dflash_shared.terminal import note, progress


def extract(settings: ExtractSettings) -> None:
    request = Request(settings)
    request.check_destination()
    store = settings.store
    if layout.COMPLETE in layout.committed(store):
        note(f"{store} is already complete")
        return
    with sole_writer(store):
        request.check_destination()  # again, now that nobody else can write
        if layout.PLAN not in layout.committed(store):
            create_store(request)
        writer = StoreWriter(store, layout.read_manifest(store))
        if request.target.info().fingerprint != writer.manifest.target.fingerprint:
            raise DFlashError(f"{store} was begun with other weights than {settings.model} has; choose another --store")
        batch_tokens = settings.batch_tokens or (16384 if request.device.type == "cuda" else 2048)
        try:
            _fill(writer, request.target, batch_tokens)
        except torch.OutOfMemoryError:
            raise DFlashError(
                f"the device ran out of memory; repeat with --batch-tokens below {batch_tokens}"
            ) from None


def _fill(writer: StoreWriter, target: Target, batch_tokens: int) -> None:
    manifest = writer.manifest
    records = layout.committed(writer.path)
    todo = [shard for shard in manifest.shards() if layout.shard_record(*shard) not in records]
    total = sum(split.tokens for split in manifest.splits.values())
    left = sum(writer.shard_tokens(*shard) for shard in todo)
    with progress("extract", total, "tokens", total - left) as advance:
        for split, shard in todo:
            arrays = compute_shard(target, writer.planned(split, shard), manifest, split, batch_tokens, advance)
            writer.write_shard(split, shard, arrays)
    writer.finish()
