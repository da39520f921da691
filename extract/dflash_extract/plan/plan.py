"""Makes a part's plan from the data alone: each document's split and place, the manifest, and the files of tokens."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from dflash_extract.checkpoint.info import provisional_target
from dflash_extract.plan import earlier_formats
from dflash_extract.plan.corpus import Corpus, Spool, read_corpus
from dflash_extract.plan.destination import Destination
from dflash_extract.plan.placement import Prefixes, place
from dflash_extract.plan.request import Request
from dflash_extract.plan.splitting import split_members
from dflash_extract.settings import DEFAULT_SHARD_TOKENS
from dflash_extract.write.arrays import CHUNK_TOKENS, File, array_metadata, index_files, shard_file, table_files
from dflash_shared.conversations import NO_KEYS, Conversations, find_conversations
from dflash_shared.errors import DFlashError
from dflash_shared.store import lookup
from dflash_shared.store.layout import COPY, PLANNED, SPLITS, Manifest, Source, SplitInfo
from dflash_shared.terminal import note

_MAX_UNFILLED_TOKENS = 1 << 24  # each file of a shard has an index of all its chunks, which is 4 MB for this many


@dataclass(frozen=True)
class Plan:
    """The documents of one part, and their places."""

    manifest: Manifest  # without the id and the other facts that need the target's weights
    corpus: Corpus
    conversations: Conversations  # of the corpus
    members: dict[str, np.ndarray]  # by split: its documents' indices in the corpus
    documents: dict[str, np.ndarray]  # by split: their `layout.DOCUMENT`s, as the store will have them
    copies: np.ndarray  # a `layout.COPY` for each document that the store has under another source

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
                    tokens = self.corpus.tokens(in_corpus)
                    np.add.at(token_counts, tokens, 1)
                    shared = documents["borrowed"][index]
                    own_tokens.append(tokens[shared:])
                    own_masks.append(self.corpus.loss_mask(in_corpus)[shared:])
                yield shard_file(self.manifest, split, "tokens", shard, np.concatenate(own_tokens))
                yield shard_file(self.manifest, split, "loss_mask", shard, np.concatenate(own_masks))

            ids, keys, common = self.conversations
            conversations = Conversations(ids[self.members[split]], self._of_split(split, keys), common)
            yield from index_files(split, documents, self._of_split(split, self.corpus.answers), conversations)
        yield from table_files("statistics/token_counts", token_counts)
        if len(self.copies):
            yield from table_files("train/copies", self.copies)

    def _of_split(self, split: str, table: np.ndarray) -> np.ndarray:
        """Return the split's entries of a table about the corpus's documents, numbered as the store will have them."""
        entries = table[np.isin(table["document"], self.members[split])]
        entries["document"] = np.searchsorted(self.members[split], entries["document"])
        return entries


@contextmanager
def make_plan(request: Request, destination: Destination) -> Iterator[Plan]:
    """Tokenise the data and place the documents that the earlier parts lack. They can be read within the block."""
    earlier, begun = destination.earlier, destination.begun
    # The spool goes on the store's disk, because the system's temporary folder is often small or in memory.
    folder = request.store.folder
    with closing(Spool(folder if folder and folder.is_dir() else Path(tempfile.gettempdir()))) as spool:
        corpus = read_corpus(request, spool, earlier)

        # Group the documents into conversations, and give each conversation to one split.
        prefixes = Prefixes(corpus)
        continuations = prefixes.continuations()
        common = np.concatenate([NO_KEYS, *(part.conversations(split).common for part in earlier for split in SPLITS)])
        conversations = find_conversations(
            corpus.index, corpus.answers, corpus.links, corpus.records, prefixes.parents(), continuations, common
        )
        if begun and earlier_formats.is_earlier(begun):
            indexes = [part.index(split) for part in earlier for split in SPLITS]
            stored = destination.intact_indexes()
            members = earlier_formats.stored_split(corpus.index["hash"], stored, indexes, destination.location)
            copied = np.empty(0, np.int64)
        else:
            is_final = continuations == np.arange(len(continuations))
            members, copied = split_members(corpus, conversations, is_final, request.settings, earlier)

        # Number the sources that give the part a document or a copy.
        new = np.concatenate(list(members.values()))
        used = list(dict.fromkeys(corpus.index["source"][np.sort(np.append(new, copied))].tolist()))
        renumbered = np.zeros(len(corpus.sources), np.int64)
        renumbered[used] = np.arange(len(used))
        source_of = renumbered[corpus.index["source"]]
        copies = np.stack([corpus.matches[copied], source_of[copied]], axis=1).view(COPY)[:, 0]

        # Fill each split's shards.
        shard_tokens, shard_rows = _shard_size(corpus.index[new], corpus.sources, request.settings.shard_tokens, begun)
        shares_prefixes = _shares_prefixes(request, begun)
        documents = {split: corpus.index[own] for split, own in members.items()}
        splits = {}
        for split, own in members.items():
            order, shared = np.arange(len(own)), np.zeros(len(own), np.int64)
            if shares_prefixes and len(own):
                order, shared = prefixes.sharing_order(own)
            documents[split]["source"] = source_of[own]
            shards = place(documents[split], order, shared, shard_tokens, shard_rows)
            splits[split] = _split_info(documents[split], shards, destination.coding.codec_of(split))

        sources = [corpus.sources[number] for number in used]
        manifest = Manifest(
            previous_id=earlier[-1].manifest.id if earlier else None,
            target=provisional_target(request.pretrained, corpus.stop_ids),
            target_config=request.pretrained.config_values,
            layers=request.layers,
            top_k=request.settings.top_k,
            final_hidden=request.settings.final_hidden,
            joint_components=destination.coding.joint_components,
            principal_bytes=destination.coding.principal_bytes,
            shard_rows=shard_rows,
            splits=splits,
            sources=sources,
            source_counts=lookup.count_by_source(sources, np.concatenate(list(documents.values()))),
            data_sha256=request.data_sha256,
            rows=corpus.summary,
            documents_sha256=corpus.digest,
            chat_template=request.pretrained.template,
            template_date=request.pretrained.template_date,
            settings=request.settings.recorded_settings(),
            versions=package_versions(),
        )
        yield Plan(manifest, corpus, conversations, members, documents, copies)


def package_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("dflash-offline", "torch", "transformers")}


def _split_info(documents: np.ndarray, shards: int, codec_id: str) -> SplitInfo:
    return SplitInfo(
        documents=len(documents),
        tokens=int(documents["length"].sum()),
        supervised_tokens=int(documents["supervised"].sum()),
        shards=shards,
        codec=codec_id,
        stored_tokens=int(lookup.own_lengths(documents).sum()),
    )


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


def _shares_prefixes(request: Request, begun: Manifest | None) -> bool:
    if not request.settings.share_prefixes or (begun and not earlier_formats.can_share_prefixes(begun)):
        return False
    switch = request.pretrained.rope_switch
    if switch and request.settings.max_length > switch:
        note(f"no prefix is shared, since this target gives one other states in a document of over {switch:,} tokens")
        return False
    return True
