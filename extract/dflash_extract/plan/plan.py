"""Makes a part's plan from the data alone: each document's split and place, the manifest, and the files of tokens.

All documents of one conversation go to the same split, so that no validation answer is trained on.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import metadata
from pathlib import Path

import numpy as np

from dflash_extract.images import pending
from dflash_extract.images.keys import plain
from dflash_extract.inputs.sources import joint_sha256
from dflash_extract.plan.corpus import NEW, UNSPLIT, Corpus, Prefixes, Spool
from dflash_extract.plan.request import Destination, Request
from dflash_extract.settings import DEFAULT_SHARD_TOKENS, ExtractSettings
from dflash_extract.write.arrays import CHUNK_TOKENS, File, array_metadata, index_files, shard_file, table_files
from dflash_extract.write.placement import MAX_GROWN_TOKENS, fits_the_hub, grouped_by_source, place
from dflash_extract.write.writer import in_background
from dflash_shared.conversations import NO_KEYS, Conversations, entries_of, find_conversations, joined, shuffle_keys
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store import lookup
from dflash_shared.store.layout import COPY, PLANNED, SPLITS, Manifest, Source
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_MAX_UNFILLED_TOKENS = 1 << 24  # each file of a shard has an index of all its chunks, which is 4 MB for this many
MAX_VAL_DOCUMENTS = 2000  # their states are stored exactly
_LARGEST_SHARE = 0.2  # of the documents, that one unusually large conversation may take from training


class Plan:
    """The documents that the store's earlier parts lack, and their places. Their tokens are in `spool`."""

    def __init__(self, request: Request, destination: Destination, spool: Spool) -> None:
        settings, pretrained = request.settings, request.pretrained
        earlier, begun = destination.earlier, destination.begun
        self.corpus = corpus = Corpus(request, spool, earlier)

        # Group the documents into conversations, and give each conversation to one split.
        prefixes = Prefixes(corpus)
        continuations = prefixes.continuations()
        common = np.concatenate([NO_KEYS, *(part.conversations(split).common for part in earlier for split in SPLITS)])
        self.conversations = find_conversations(
            corpus.index, corpus.answers, corpus.links, corpus.records, prefixes.parents(), continuations, common
        )
        is_final = continuations == np.arange(len(continuations))
        members, copied = self._split(is_final, settings, earlier)
        self.members = members  # by split: its documents' indices in the corpus

        # Number the sources that give the part a document, or a copy of one that another source has stored.
        new = np.concatenate(list(members.values()))
        used = list(dict.fromkeys(corpus.index["source"][np.sort(np.append(new, copied))].tolist()))
        sources = [corpus.sources[number] for number in used]
        renumbered = np.zeros(len(corpus.sources), np.int64)
        renumbered[used] = np.arange(len(used))
        source_of = renumbered[corpus.index["source"]]
        self.copies = np.stack([corpus.matches[copied], source_of[copied]], axis=1).view(COPY)[:, 0]

        # Order each split's documents so that neighbours share their prefixes.
        shares_prefixes = settings.share_prefixes
        if shares_prefixes and (switch := pretrained.rope_switch) and settings.max_length > switch:
            note(f"no prefix is shared, since this target's RoPE changes in a document of over {switch:,} tokens")
            shares_prefixes = False
        self.documents = {split: corpus.index[own] for split, own in members.items()}  # as the store will have them
        self._images = {split: entries_of(corpus.images, own) for split, own in members.items()}
        self._placeholder = pretrained.image_token_id or 0
        orders = {}
        for split, own in members.items():
            self.documents[split]["source"] = source_of[own]
            orders[split] = np.arange(len(own)), np.zeros(len(own), np.int64)
            if shares_prefixes and len(own):
                orders[split] = prefixes.sharing_order(own)
            orders[split] = grouped_by_source(self.documents[split], *orders[split])
        shard_tokens, shard_rows = _shard_size(corpus.index[new], corpus.sources, settings.shard_tokens, begun)

        # Calibration adds the id, and the other facts that need the target's weights.
        self.manifest = Manifest(
            previous_id=earlier[-1].manifest.id if earlier else None,
            target=pretrained.provisional_info(corpus.stop_ids),
            target_config=pretrained.config_values,
            layers=request.layers,
            top_k=settings.top_k,
            final_hidden=settings.final_hidden,
            joint_components=destination.coding.joint_components,
            principal_bytes=destination.coding.principal_bytes,
            shard_rows=shard_rows,
            splits={},
            sources=sources,
            source_counts=lookup.count_by_source(sources, np.concatenate(list(self.documents.values()))),
            data_sha256=joint_sha256(request.files),
            rows=corpus.counts,
            documents_sha256=corpus.digest,
            chat_template=pretrained.template,
            template_date=pretrained.template_date,
            earlier_renderings=[way for file in request.files for part in file.manifests for way in part.renderings()],
            settings={name: value for name, value in settings.result_settings().items() if value is not None},
            versions=package_versions(),
        )

        # Fill the shards, and start again with larger ones as long as the default gives too many files.
        is_default = settings.shard_tokens == DEFAULT_SHARD_TOKENS
        is_chosen = "shard_tokens" in settings.model_fields_set.difference(request.inherited)
        while True:
            grown = self.manifest.shard_rows if is_default and self.manifest.shard_rows >= 2 * shard_tokens else 0
            for split, documents in self.documents.items():
                most = max(shard_tokens, grown if split == "train" else grown // 4)  # exact states take more memory
                shards = place(documents, *orders[split], most, self.manifest.shard_rows)
                codec = destination.coding.codec_of(split)
                self.manifest.splits[split] = lookup.split_info(documents, self._images[split], shards, codec)
            can_grow = is_default and not is_chosen and not begun and self.manifest.shard_rows < MAX_GROWN_TOKENS
            if not can_grow or fits_the_hub([*(part.manifest for part in earlier), self.manifest]):
                break
            self.manifest.shard_rows *= 2

    def _split(
        self, is_final: np.ndarray, settings: ExtractSettings, earlier: list[Part]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the indices in the corpus of each split's new documents, and of copies from other sources.

        is_final: [documents], whether no other continues it. Only those count towards a conversation's size.
        earlier: the parts that the store has. A conversation that they began stays in its split.
        """
        corpus, conversations = self.corpus, self.conversations
        before = [part.conversations(split) for split in ("train", "val") for part in earlier]
        counts = [sum(part.manifest.splits[split].documents for part in earlier) for split in ("train", "val")]
        trained, held, ids = np.split(joined([*before, conversations]).ids, np.cumsum(counts))
        was_trained, was_held = np.isin(ids, trained), np.isin(ids, held)

        is_chosen = np.full(len(ids), settings.val_fraction == 1)
        if 0 < settings.val_fraction < 1:
            # The draw is among all of the data, stored or not, as it would be in one extraction.
            candidates = conversations.ids[is_final]
            wanted = max(1, round(settings.val_fraction * len(np.unique(candidates))))
            in_one_extraction = ids[is_final][held_out(candidates, wanted, MAX_VAL_DOCUMENTS)]
            held_besides = np.isin(held, in_one_extraction, invert=True).sum()
            chosen = candidates[held_out(candidates, wanted, MAX_VAL_DOCUMENTS - held_besides)]
            is_chosen = np.isin(ids, ids[np.isin(conversations.ids, chosen)])

            # A store's documents keep their split, and take the rest of their conversations with them.
            is_trained, is_held = (np.isin(ids, ids[corpus.sides == side]) for side in range(len(SPLITS)))
            is_chosen = np.where(corpus.sides == UNSPLIT, is_held | (is_chosen & ~is_trained), corpus.sides == 1)
            if not earlier and not len(chosen) and len(candidates) > 1:
                note("warning: nothing is held out for validation, because all records belong to one conversation")
        is_held = was_held | (is_chosen & ~was_trained)

        is_drawn = np.full(len(ids), True)
        if settings.sample:  # each split's first record moves to the front of the draw, so that both get one
            draws = np.unique(corpus.draws)
            firsts = [corpus.draws[side].min() for side in (~is_held, is_held) if side.any()]
            in_order = np.append(firsts, np.setdiff1d(draws, firsts))
            is_drawn = np.isin(corpus.draws, in_order[: (draws < settings.sample).sum()])

        is_new = is_drawn & (corpus.matches == NEW)
        is_torn = is_new & was_trained & was_held  # in either split, it would share answers with the other
        data = ", ".join(settings.data)
        if is_torn.any():
            note(f"{data}: documents left out for continuing both a trained and a held-out one: {is_torn.sum():,}")
        if not (is_new & ~is_torn).any():
            raise DFlashError(f"the store has every document of {data} already; give a file with new ones")
        if already_stored := (is_drawn & ~is_new).sum():
            note(f"{data}: documents left out for being in the store already: {already_stored:,}")
        members = {"train": np.flatnonzero(is_new & ~is_held), "val": np.flatnonzero(is_new & is_held & ~is_torn)}
        return members, np.flatnonzero(is_drawn & (corpus.matches >= 0))

    def files(self) -> Iterator[File]:
        """Yield the token ids, the loss masks and the tables about them."""
        token_counts = np.zeros(self.manifest.target.vocab_size, np.int64)
        for split, documents in self.documents.items():
            yield from (array_metadata(self.manifest, split, name) for name in PLANNED)
            by_shard = lookup.members_by_shard(documents, self.manifest.splits[split].shards, self.manifest.shard_rows)
            for shard, indices in enumerate(by_shard):
                own_tokens = []
                own_masks = []
                for index in indices:
                    in_corpus = self.corpus.index[self.members[split][index]]
                    tokens = plain(self.corpus.spool.tokens(in_corpus), self._placeholder)
                    np.add.at(token_counts, tokens, 1)
                    shared = documents["borrowed"][index]
                    own_tokens.append(tokens[shared:])
                    own_masks.append(self.corpus.spool.loss_mask(in_corpus)[shared:])
                yield shard_file(self.manifest, split, "tokens", shard, np.concatenate(own_tokens))
                yield shard_file(self.manifest, split, "loss_mask", shard, np.concatenate(own_masks))

            ids, keys, common = self.conversations
            own = self.members[split]
            conversations = Conversations(ids[own], entries_of(keys, own), common)
            yield from index_files(
                split, documents, entries_of(self.corpus.answers, own), self._images[split], conversations
            )
        yield from table_files("statistics/token_counts", token_counts)
        if len(self.copies):
            yield from table_files("train/copies", self.copies)

    def copy_images(self, part: Location) -> None:
        """Put the documents' images where the workers will look for them."""
        spool = self.corpus.spool
        with in_background(8) as submit:
            for value in np.unique(np.concatenate([table["hash"] for table in self._images.values()])).tolist():
                submit(part.write, pending.key_of(value), spool.read(*spool.images[value]))


@contextmanager
def make_plan(request: Request, destination: Destination) -> Iterator[Plan]:
    # The spool goes on the store's disk, because the system's temporary folder is often small or in memory.
    folder = request.store.folder
    with closing(Spool(folder if folder and folder.is_dir() else Path(tempfile.gettempdir()))) as spool:
        yield Plan(request, destination, spool)


def package_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("dflash-offline", "torch", "transformers")}


def _shard_size(documents: np.ndarray, sources: list[Source], asked: int, begun: Manifest | None) -> tuple[int, int]:
    """Return the most tokens in a shard, and its capacity in the arrays, which is a multiple of the chunk size."""
    longest = documents[documents["length"].argmax()]
    if longest["length"] > asked and asked != DEFAULT_SHARD_TOKENS:  # only the default grows to fit a document
        raise DFlashError(
            f"{sources[longest['source']].name_of(longest)} has {longest['length']} tokens, "
            "more than a shard; raise --shard-tokens or lower --max-length"
        )
    tokens = max(asked, int(longest["length"]))
    if begun:
        return tokens, begun.shard_rows
    capacity = min(tokens, int(documents["length"].sum())) if tokens > _MAX_UNFILLED_TOKENS else tokens
    return tokens, math.ceil(capacity / CHUNK_TOKENS) * CHUNK_TOKENS


def held_out(conversations: np.ndarray, wanted: int, most_documents: int = MAX_VAL_DOCUMENTS) -> np.ndarray:
    """Mark the documents of `wanted` conversations, each as likely as any other, or fewer if they are too many."""
    ids, conversation_of, sizes = np.unique(conversations, return_inverse=True, return_counts=True)
    order = shuffle_keys(ids, 0x56414C).argsort()
    largest = max(min(_LARGEST_SHARE * len(conversations), MAX_VAL_DOCUMENTS), 2 * np.median(sizes))
    order = order[sizes[order] <= largest][: min(wanted, len(ids) - 1)]  # something must be left to train on
    documents_before = sizes[order].cumsum() - sizes[order]
    return np.isin(conversation_of, order[documents_before < most_documents])
