"""`dflash-extract info --card`: writes a store's dataset card for the Hub. `card.jinja` has its text."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from dflash_extract.edit.anonymous import ANONYMOUS_NAME, anonymous
from dflash_extract.edit.choice import source_names
from dflash_extract.write.placement import fits_the_hub
from dflash_extract.write.writer import readable
from dflash_shared.cards import CARD, render_card
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import open_all_parts
from dflash_shared.terminal import note


def write_card(path: str, facts: dict[str, Any], describe_data: bool) -> None:
    """facts: what `info` says of the store."""
    store = open_all_parts(path)
    manifests = [part.manifest for part in store.parts]
    names = {name: name if ANONYMOUS_NAME.fullmatch(name) else "" for name in source_names([store])}
    if not describe_data and any(anonymous(manifest, names) != manifest for manifest in manifests):
        raise DFlashError(
            f"{path} names files, local paths or sources; publish a copy from `dflash-extract convert --anonymise`, "
            "or give --describe-data"
        )
    if not fits_the_hub(manifests):
        note(f"warning: {path} has more files than the Hub advises; a copy from `dflash-extract convert` has fewer")

    target = store.manifest.target
    values = {"target": target, "licence": _licence(target), "describe_data": describe_data}
    card = render_card(__package__, facts=facts, size=readable(facts["bytes"]), **values).encode()
    if not Location(path).compare_and_swap(CARD, card):
        raise DFlashError(f"{path}/{CARD} exists, and may have been edited; move it away first")
    note(f"wrote {path}/{CARD}; put the repository's name and the data's own licence in it")


def _licence(target: TargetInfo) -> str | None:
    """Read the licence's name from the target's model card."""
    data = None
    with suppress(Exception):  # the Hub's client and the YAML parser raise kinds of their own
        file = Path(target.model, CARD)
        if target.revision:
            file = Path(huggingface_hub.hf_hub_download(target.model, CARD, revision=target.revision))
        data = huggingface_hub.metadata_load(file)
    if data and (licence := data.get("license_name") or data.get("license")):
        return str(licence)
    note(f"warning: no licence was found in the model card of {target.model}; put it in the dataset card")
    return None
