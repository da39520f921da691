"""A `Choice` says which of a store's documents stay, and a `Subset` makes what is then left of one of its parts.

A shard that loses no document stays as it is. The documents that are left in the others move into new shards, with
the same order and the same shared prefixes. A prefix whose parent is gone passes to the first document that needs it.

No state is rounded again unless it must be. An intact shard's files are copied byte for byte, and a repacked shard's
rows as they are coded. Only a change of codec decodes the states. Dropping layers is no such change, except with
`--bits`, which codes all layers together.
"""

import hashlib
from collections.abc import Container, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from dflash_extract.write import writer
from dflash_extract.write.arrays import File, data_bytes, index_files, shard_file, table_files
from dflash_extract.write.placement import place, shared_among
from dflash_extract.write.shards import PlannedShard
from dflash_shared.conversations import Conversations, entries_of
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import codecs, layout, lookup, records
from dflash_shared.store.layout import SPLITS, Manifest, Shard
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store
from dflash_shared.store.sources import abridged
from dflash_shared.terminal import progress

_TOKENS_AT_ONCE = 1024  # are decoded and encoded, to bound the device's memory


def source_names(stores: Sequence[Store], asked: Sequence[str] = ()) -> list[str]:
    """Return the names of the stores' sources, which must include those that `--source` has `asked` for."""
    names = list(dict.fromkeys(source.source_name for store in stores for source in store.manifest.sources))
    if unknown := set(asked).difference(names):
        raise DFlashError(f"--source {min(unknown)} is not in the store; choose among {', '.join(abridged(names))}")
    return names


class Choice:
    """The documents that stay, at first those of the sources with these `names`. All indices count through all parts.

    is_kept: [documents], the training split's and then the validation split's.
    sources: [documents], the source of each.
    """

    def __init__(self, store: Store, names: Container[str]) -> None:
        self.store = store
        is_wanted = np.array([source.source_name in names for source in store.manifest.sources])
        self.sources = np.concatenate([store.index(split)["source"] for split in layout.SPLITS])

        # A document that is stored once for several sources passes to the first of them that stays.
        copies = store.copies()
        copies = copies[is_wanted[copies["source"]]]
        _, firsts = np.unique(copies["document"], return_index=True)
        heirs = firsts[~is_wanted[self.sources[copies["document"][firsts]]]]
        self.sources[copies["document"][heirs]] = copies["source"][heirs]
        self._copies = np.delete(copies, heirs)
        self.is_kept = is_wanted[self.sources]

    def copies(self) -> np.ndarray:
        """Return the `layout.COPY`s of the documents that stay."""
        return self._copies[self.is_kept[self._copies["document"]]]


def keep_sample(choices: Sequence[Choice], count: int) -> None:
    """Keep that many of all the documents that are kept so far. A smaller sample lies within a larger one."""
    is_kept = np.concatenate([choice.is_kept for choice in choices])
    sizes = [choice.store.manifest.splits[split].documents for choice in choices for split in layout.SPLITS]
    is_val = np.repeat([False, True] * len(choices), sizes)
    draws = np.random.default_rng(seed=0).random(len(is_kept))
    for rank, is_member in enumerate([is_kept & ~is_val, is_kept & is_val]):
        if is_member.any():  # each split's first moves to the front of the draw, so that both get one
            draws[np.where(is_member, draws, np.inf).argmin()] = rank - 2
    is_kept &= np.where(is_kept, draws, np.inf).argsort().argsort() < count
    ends = np.cumsum([len(choice.is_kept) for choice in choices])
    for choice, own in zip(choices, np.split(is_kept, ends[:-1]), strict=True):
        choice.is_kept = own


class Subset:
    """The part with this number, as it will be.

    in_place: shards keep their numbers and new ones follow the last, so that no old file has to be overwritten.
    least_rows: a part with smaller shards is repacked into shards of this size.
    first_document: how many training documents of other stores will come before this store's.

    manifest: it lacks its new id. intact: the old number of each shard that stays as it is. repacked: the new shards.
    """

    def __init__(
        self, choice: Choice, number: int, *, in_place: bool = False, least_rows: int = 0, first_document: int = 0
    ) -> None:
        store = self.store = choice.store
        old = self.old = store.parts[number]
        first_source = sum(len(part.manifest.sources) for part in store.parts[:number])

        # Take this part's share of the choice.
        self._kept: dict[str, np.ndarray] = {}  # by split, the old index of each document
        self.documents: dict[str, np.ndarray] = {}
        for split, first in (("train", 0), ("val", store.manifest.splits["train"].documents)):
            first += sum(part.manifest.splits[split].documents for part in store.parts[:number])
            kept = self._kept[split] = np.flatnonzero(choice.is_kept[first : first + len(old.index(split))])
            documents = self.documents[split] = old.index(split)[kept]
            sources = choice.sources[first + kept]
            documents["line"][sources != first_source + documents["source"]] = 0  # a copy's line is not recorded
            documents["source"] = sources
        copies = choice.copies()
        copies = copies[np.isin(copies["source"], first_source + np.arange(len(old.manifest.sources)))]
        copies["document"] = first_document + choice.is_kept.cumsum()[copies["document"]] - 1
        self._copies = copies

        # Number the sources that are left.
        tables = [*self.documents.values(), copies]
        used = np.unique(np.concatenate([table["source"] for table in tables]))
        for table in tables:
            table["source"] = np.searchsorted(used, table["source"])
        left = [store.manifest.sources[source] for source in used]

        self.intact: dict[Shard, int] = {}
        self.repacked: list[Shard] = []
        shard_rows = max(old.manifest.shard_rows, least_rows)
        splits = {split: self._place(split, shard_rows, in_place) for split in SPLITS}
        self.manifest: Manifest = old.manifest.model_copy(
            update={"format_version": layout.FORMAT_VERSION, "splits": splits, "shard_rows": shard_rows}
        )
        self._members = {
            split: lookup.members_by_shard(self.documents[split], splits[split].shards, shard_rows) for split in SPLITS
        }

        sizes = [*(len(old.index(split)) for split in SPLITS), len(old.copies())]
        self.is_changed = list(map(len, tables)) != sizes or left != old.manifest.sources
        if self.is_changed:
            content = b"".join(table.tobytes() for table in (*self._kept.values(), used, copies))
            self.manifest.documents_sha256 = hashlib.sha256(old.manifest.id.encode() + content).hexdigest()
            self.manifest.sources = left
            self.manifest.source_counts = lookup.count_by_source(left, np.concatenate(tables[:2]))
            self.manifest.rows = {}  # it counts records that are gone, and may name their files

    def _place(self, split: str, shard_rows: int, in_place: bool) -> layout.SplitInfo:
        """Set the positions and the parents of the split's documents."""
        old, kept, documents = self.old.index(split), self._kept[split], self.documents[split]
        before = self.old.manifest.splits[split]
        shard_of = old["start"] // self.old.manifest.shard_rows
        touched = np.unique(np.delete(shard_of, kept) if shard_rows == self.old.manifest.shard_rows else shard_of)
        intact = np.setdiff1d(shard_of, touched)
        self.intact |= {(split, each if in_place else new): each for new, each in enumerate(intact.tolist())}
        documents["lender"] = np.searchsorted(kept, documents["lender"])
        if not in_place:
            documents["start"] += (np.searchsorted(intact, shard_of[kept]) - shard_of[kept]) * shard_rows

        # Repack what the other shards keep, in the order in which it is stored.
        order = np.flatnonzero(np.isin(shard_of, touched))
        order = order[old["start"][order].argsort()]
        places = np.flatnonzero(np.isin(order, kept))
        first = end = before.shards if in_place else len(intact)
        if len(places):
            shared = shared_among(old["borrowed"][order], places)
            moved = np.searchsorted(kept, order[places])
            fullest = int((old["start"] % self.old.manifest.shard_rows + lookup.own_lengths(old)).max())
            most = shard_rows if split == "train" else max(fullest, shard_rows // 4)  # exact states take more memory
            end += place(documents, moved, shared, most, shard_rows)
            documents["start"][moved] += first * shard_rows
        self.repacked += [(split, shard) for shard in range(first, end)]
        removed = sorted([*before.removed_shards, *touched.tolist()]) if in_place else []
        return lookup.split_info(documents, entries_of(self.old.images(split), kept), end, before.codec, removed)

    def repacked_bytes(self) -> int:
        """Estimate the size of the new shards."""
        shards = ({split: self.documents[split][self._members[split][shard]]} for split, shard in self.repacked)
        return sum(data_bytes(self.manifest, documents) for documents in shards)

    def positions(self, split: str, shard: int) -> np.ndarray:
        """Return the old position of each token of a new shard. They rise."""
        members = self._members[split][shard]
        pairs = zip(self._kept[split][members], self.documents[split]["borrowed"][members], strict=True)
        return np.concatenate([lookup.token_positions(self.old.index(split), old)[shared:] for old, shared in pairs])

    def token_files(self) -> Iterator[File]:
        """Yield the tokens and the loss masks of the repacked shards."""
        for split, shard in self.repacked:
            tokens = self.old.read_positions(split, ["tokens"], self.positions(split, shard))["tokens"]
            yield shard_file(self.manifest, split, "tokens", shard, tokens.numpy())
            masks = []  # each is its document's own, since the parent whose mask was stored may be gone
            for member in self._members[split][shard]:
                document, answers = self.documents[split][member], self.old.answers_of(split, self._kept[split][member])
                masks.append(lookup.mask_of(answers, document["length"]).numpy()[document["borrowed"] :])
            yield shard_file(self.manifest, split, "loss_mask", shard, np.concatenate(masks))

    def table_files(self) -> Iterator[File]:
        """Yield the tables about the documents."""
        for split, kept in self._kept.items():
            ids, keys, common = self.old.conversations(split)
            conversations = Conversations(ids[kept], entries_of(keys, kept), common)
            answers, images = entries_of(self.old.answers(split), kept), entries_of(self.old.images(split), kept)
            yield from index_files(split, self.documents[split], answers, images, conversations)
        if len(self._copies):
            yield from table_files("train/copies", self._copies)

        # Read the tokens of the documents that stay or of those that go, whichever are fewer.
        counts = self.old.tensor("statistics/token_counts").numpy()
        is_mostly_kept = 2 * sum(map(len, self._kept.values())) > sum(len(self.old.index(split)) for split in SPLITS)
        counted = np.zeros_like(counts)
        for split, kept in self._kept.items():
            numbers = np.setdiff1d(np.arange(len(self.old.index(split))), kept) if is_mostly_kept else kept
            for some in np.array_split(numbers, len(numbers) // 256 + 1):
                for tokens in in_threads(partial(self.old.tokens, split), some):
                    np.add.at(counted, tokens, 1)
        yield from table_files("statistics/token_counts", counts - counted if is_mostly_kept else counted)


def changes_codec(old: Manifest, new: Manifest, split: str = "train") -> bool:
    if old.splits[split].codec == new.splits[split].codec == codecs.PRINCIPAL:
        return (old.layers, old.principal_bytes) != (new.layers, new.principal_bytes)
    return old.splits[split].codec != new.splits[split].codec


def write_shards(subset: Subset, new: Part, location: Location, shards: Sequence[Shard], device: torch.device) -> None:
    """Write and commit these shards of `new`, whose files lie at `location`."""
    writer.require_room_for_shards(location, new, shards)
    with progress("write", len(shards), "shards") as advance:
        for shard in shards:
            writer.write_shard(location, new.manifest.id, shard, _shard_files(subset, new, *shard, device))
            advance(1)


def _shard_files(subset: Subset, new: Part, split: str, shard: int, device: torch.device) -> Iterator[File]:
    old, manifest = subset.old, new.manifest
    states = manifest.state_arrays(split, manifest.layers)
    is_recoded = changes_codec(old.manifest, manifest, split)
    if (number := subset.intact.get((split, shard))) is not None and manifest.top_k in (0, old.manifest.top_k):
        record = records.read_record(old.location, records.shard_record(split, number))
        if record is None:
            raise records.Damage(old.location, records.record_key(records.shard_record(split, number)))
        for name in (*manifest.teacher_arrays(), *(() if is_recoded else states)):
            old_key, key = (layout.shard_key(f"{split}/{name}", each, rank=2) for each in (number, shard))
            yield key, old.file(old_key, record["files"])
    else:
        positions = subset.positions(split, shard)
        teacher = old.read_positions(split, manifest.teacher_arrays(), positions)
        if manifest.top_k:
            ids, logprobs = (teacher[name] for name in layout.TEACHER)
            teacher |= zip(layout.TEACHER, lookup.cut_teacher(ids, logprobs, manifest.top_k), strict=True)
        is_unused = ~PlannedShard(new, split, shard).has_teacher  # as in a prefix that only a removed parent supervised
        for values in teacher.values():
            values[is_unused] = 0

        def repacked(name: str) -> File:
            values = teacher[name] if name in teacher else old.read_positions(split, [name], positions)[name]
            return shard_file(manifest, split, name, shard, layout.to_stored(values))

        yield from in_threads(repacked, [*teacher, *(() if is_recoded else states)])
    if not is_recoded:
        return

    old_states = old.manifest.state_arrays(split, manifest.layers)
    positions = subset.positions(split, shard)
    pieces = []
    for first in range(0, len(positions), _TOKENS_AT_ONCE):
        stored = old.read_positions(split, old_states, positions[first : first + _TOKENS_AT_ONCE])
        decoded = old.codec(split, manifest.layers).decode([stored[name].to(device) for name in old_states])
        pieces.append([values.cpu() for values in new.codec(split, manifest.layers).encode(decoded)])
    for name, column in zip(states, zip(*pieces, strict=True), strict=True):
        yield shard_file(manifest, split, name, shard, layout.to_stored(torch.cat(column)))
