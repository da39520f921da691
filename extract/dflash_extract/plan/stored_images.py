"""Finds the images of some stored documents in the data again, for `verify --model`. A store has only their hashes."""

import os
from collections import defaultdict

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.images.files import bytes_of
from dflash_extract.images.keys import image_hash
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import READING_SETTINGS
from dflash_extract.settings import DataSettings, VerifySettings
from dflash_extract.tokenise.encoder import Encoder
from dflash_shared.store import lookup
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note


def find_images(
    store: Store, sample: list[tuple[str, int]], pretrained: PretrainedTarget, asked: VerifySettings
) -> tuple[list[tuple[str, int]], dict[int, bytes]]:
    """Return the sample without the documents whose images are gone, and the others' images by hash."""
    needed = {}
    lines: dict[tuple[Part, int], set[int]] = defaultdict(set)  # by source
    for split, number in sample:
        part, index = store.locate(split, number)
        needed[split, number] = set(lookup.answers_of(part.images(split), index)["hash"].tolist())
        if needed[split, number]:
            lines[part, part.index(split)["source"][index]].add(part.index(split)["line"][index])

    images: dict[int, bytes] = {}
    for (part, number), wanted in lines.items():
        source = part.manifest.sources[number]
        # A store may be a stranger's, so only the user can name data on another machine.
        if not (data := asked.data or ([source.file] if os.path.isfile(source.file) else [])):
            continue
        values = {name: part.manifest.settings.get(name) for name in READING_SETTINGS}
        values |= {"image_root": asked.image_root or source.image_root, "fetch_images": asked.fetch_images}
        settings = DataSettings.model_validate(values | {"model": pretrained.name, "data": data})
        encoder = Encoder(pretrained, settings, part.manifest.settings["max_length"])
        with data_files(settings) as files:
            for record in (each for each in read_records(files, settings) if each.number in wanted):
                contents = [bytes_of(url) for each in encoder.documents(record).documents for url in each.images]
                images |= {image_hash(content): content for content in contents}

    found = [document for document in sample if needed[document] <= images.keys()]
    if missing := len(sample) - len(found):
        fix = "give the --data, --image-root or --fetch-images that finds them"
        note(f"warning: {missing:,} documents are not recomputed, since their images are not at hand; {fix}")
    return found, images
