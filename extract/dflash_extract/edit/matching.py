"""Finds a store's documents that hold the conversations of some data, for `remove --data`.

The data is tokenised as the store's own was. A stored document matches one of the data if it has the same tokens,
continues it, or is an earlier turn of it. A question that they share is not enough, and nor is a common greeting.
"""

from datetime import date

import numpy as np

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import inherited_settings
from dflash_extract.settings import ExtractSettings, RemoveSettings
from dflash_extract.tokenise.counts import counting_records
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_and_count
from dflash_shared.conversations import answer_keys, answers_in, document_hash, renumbered
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import ANSWER, SPLITS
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
