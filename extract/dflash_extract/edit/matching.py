"""Matches a store's documents with data files, which are tokenised as the store's own data was.

`remove --data` looks for the data's conversations in the store. A stored document matches one of the data if it has the
same tokens, continues it, or is an earlier turn of it. A shared question is not enough, and nor is a common greeting.
`verify --model` looks for stored documents' images in the data, since a store has only their hashes.
"""

import os
from collections import defaultdict
from datetime import date

import numpy as np

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.images.files import bytes_of
from dflash_extract.images.keys import image_hash
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import READING_SETTINGS, inherited_settings
from dflash_extract.settings import DataSettings, ExtractSettings, RemoveSettings, VerifySettings
from dflash_extract.tokenise.counts import counting_records
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_and_count
from dflash_shared.conversations import answer_keys, answers_in, document_hash, renumbered
from dflash_shared.errors import DFlashError
from dflash_shared.store import lookup
from dflash_shared.store.layout import ANSWER, SPLITS
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note


def matching_documents(store: Store, asked: RemoveSettings) -> np.ndarray:
    """Mark the matches among all of the store's documents, the training split's first."""
    hashes, answers, record_numbers = _tokenised(store, asked)
    stored_hashes = np.concatenate([store.index(split)["hash"] for split in SPLITS])
    sizes = [store.manifest.splits[split].documents for split in SPLITS]
    stored_answers = renumbered([store.answers(split) for split in SPLITS], sizes)
    common = np.concatenate([part.conversations(split).common for part in store.parts for split in SPLITS])
    is_match, is_found = np.isin(stored_hashes, hashes), np.isin(hashes, stored_hashes)

    # An answer's hash covers all the tokens before it, so a document continues any whose last answer it has.
    sides = [(stored_answers, is_match), (answers, is_found)]
    for (shorter, shorter_marks), (longer, longer_marks) in (sides, sides[::-1]):
        last = shorter[np.diff(shorter["document"], append=-1) != 0]
        last = last[np.isin(last["hash"], longer["hash"]) & ~np.isin(answer_keys(last), common)]
        shorter_marks[last["document"]] = True
        longer_marks[longer["document"][np.isin(longer["hash"], last["hash"])]] = True

    if missing := len(np.setdiff1d(record_numbers, record_numbers[is_found])):
        note(
            f"warning: {missing:,} of the {len(np.unique(record_numbers)):,} records of --data are not in the store "
            "with these answers; if `generate` answered their prompts, give their lines of its answer file"
        )
    return is_match


def _tokenised(store: Store, asked: RemoveSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the hash of each document of the data, their `ANSWER`s, and the number of each one's record."""
    target = store.manifest.target
    given = asked.model_dump(exclude_unset=True, exclude={"source", "yes"}) | {"source_column": None}
    roots = [source.image_root for source in store.manifest.sources if source.image_root]
    given = {"image_root": roots[-1]} | given if roots else given
    own_target = {"model": target.model, "revision": target.revision}
    settings = ExtractSettings(**(given if asked.model else own_target | given), store=store.path, append=True)
    manifests = [part.manifest for part in store.parts]
    hashes: list[int] = []
    answers, record_numbers = [], []
    with data_files(settings) as files:
        settings = settings.model_copy(update=inherited_settings(settings, files, manifests))
        pretrained = PretrainedTarget(settings)
        pretrained.require_vocabulary_of(target, store.path)

        # Parts may have been tokenised in different ways, and the data may be in any of them.
        ways = {way.model_dump_json(): way for manifest in manifests for way in manifest.renderings()}.values()
        usable = [way for way in ways if way.chat_template == pretrained.template]
        if not usable:
            raise DFlashError(f"{store.path} was made with another chat template; give it as --chat-template")
        if len(usable) < len(ways):
            note(f"warning: some of {store.path} was made with another chat template; repeat this with --chat-template")
        for way in usable:
            kwargs = asked.processor_kwargs or way.processor_kwargs
            settings = settings.model_copy(update={"processor_kwargs": kwargs})
            pretrained = PretrainedTarget(settings)
            pretrained.today = date.fromisoformat(way.template_date) if way.template_date else pretrained.today
            options = asked.chat_template_kwargs or way.options
            encoder = Encoder(pretrained, settings.model_copy(update={"chat_template_kwargs": options}), way.max_length)
            with counting_records(settings, files) as counts:
                records = encode_and_count(read_records(files, settings), encoder, Encoder.documents, counts)
                for number, document in ((n, each) for n, record in enumerate(records) for each in record.documents):
                    answers += [(len(hashes), *answer[:3]) for answer in answers_in(document.ids, document.mask, ())]
                    hashes.append(document_hash(document.ids))
                    record_numbers.append(number)
                counts.report_and_raise()
    return np.array(hashes), np.array(answers, ANSWER), np.array(record_numbers)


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
