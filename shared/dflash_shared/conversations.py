"""What counts as the same answer and as the same conversation. Every feature that needs to know asks this module.

An **answer** is a run of supervised tokens. Its *prompt* is all the tokens before it. Two answers are the same if both
their prompts and their own tokens are.

A **conversation** is the documents that are linked, directly or through others, by any of these:

- They come from one input record, or one of them continues the other token for token.
- They have a prompt or an answer in common. That covers copies, several samples for one prompt, a log that repeats
  its earlier turns, and one text cut at two lengths.
- They have the same opening, which is the text as far as the first user turn. That covers logs that rewrite history.
- They have an *exchange* in common: a long answer, or a short one with its question, whatever precedes it. That covers
  logs that keep only the last turns, and system prompts that hold the time.

The hashes that link are a document's *keys*. A store keeps them, so that its conversations are recognised in another
store and in a run's history. A greeting that many chats begin with would make them all one conversation, so a key that
leads to too many different final prompts is *common*, and links nothing. It stays so in all later parts of its store.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

KEY = np.dtype([("document", "<i8"), ("key", "<i8")])  # the columns of a store's `{split}/keys`
NO_KEY = 0
NO_KEYS = np.empty(0, np.int64)
_TEXT_PROMPT_TOKENS = 64  # plain text has no prompt, so its start stands in for one
# A key is common if it leads to more than this share of the final prompts, or a number within these bounds.
_COMMON_SHARE = 0.2
_COMMON_BOUNDS = (8, 2000)
# A stock reply must not chain unrelated chats together. A log's own exchange ends one record, or two after a retry.
_MAX_WITH_EXCHANGE = 64
_MAX_ENDING_IN_EXCHANGE = 2
_LONG_ANSWER = 32  # tokens


class Conversations(NamedTuple):
    """The conversations of some documents."""

    ids: np.ndarray  # [documents]
    keys: np.ndarray  # a `KEY` for each key of each document; its conversation's id is among them
    common: np.ndarray = NO_KEYS  # the keys that were left out for being common

    def have_any(self, keys: np.ndarray) -> np.ndarray:
        """Mark the documents whose conversation has one of these keys."""
        return np.isin(self.ids, self.ids[self.keys["document"][np.isin(self.keys["key"], keys)]])

    def keys_of(self, documents: np.ndarray) -> np.ndarray:
        return self.keys["key"][np.isin(self.keys["document"], documents)]


def short_hash(digest: bytes) -> int:
    """The first 63 bits, which fit a signed 64-bit column."""
    return int.from_bytes(digest[:8]) >> 1


def document_hash(tokens: np.ndarray) -> int:
    """tokens: int32."""
    return short_hash(hashlib.sha256(tokens.tobytes()).digest())


def answers_in(tokens: np.ndarray, mask: np.ndarray, stops: Sequence[int]) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the begin, the end and the hash of each answer, and the hashes of its prompt and of its exchange.

    tokens: int32. stops: the ids that end a turn.
    """
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    prefix = xxhash.xxh3_64()
    hashed = 0
    for begin, end in edges.reshape(-1, 2).tolist():
        prefix.update(tokens[hashed:begin].tobytes())
        prompt = prefix.digest() if begin > 1 else xxhash.xxh3_64_digest(tokens[:_TEXT_PROMPT_TOKENS].tobytes())
        prefix.update(tokens[begin:end].tobytes())
        answer = xxhash.xxh3_64_digest(prefix.digest(), seed=begin)

        first = begin
        if end - begin < _LONG_ANSWER:
            turn_ends = hashed + 1 + np.flatnonzero(np.equal.outer(tokens[hashed:begin], stops).any(1))
            first = turn_ends[-2] if len(turn_ends) > 1 else hashed  # the last is the question's own
        exchange = xxhash.xxh3_64_digest(tokens[first:end].tobytes(), seed=1)
        hashed = end
        yield begin, end, short_hash(answer), short_hash(prompt), short_hash(exchange)


def answer_keys(answers: np.ndarray) -> np.ndarray:
    # Runs keep answers' hashes and keys in one list, where a common answer must not be taken for a key.
    return answers["hash"] ^ 1


def candidate_keys(
    documents: np.ndarray, answers: np.ndarray, links: np.ndarray, parents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the documents' indices and their keys, common or not. The prompts' come first, then the exchanges'."""
    every = np.arange(len(documents))
    holders = np.concatenate([answers["document"]] * 3 + [every] * 3)
    keys = [*links.T, answer_keys(answers), documents["opening"], documents["hash"], documents["hash"][parents]]
    return holders, np.concatenate(keys)


def find_conversations(
    documents: np.ndarray,
    answers: np.ndarray,
    links: np.ndarray,
    records: np.ndarray,
    parents: np.ndarray,
    continuations: np.ndarray,
    common: np.ndarray = NO_KEYS,
) -> Conversations:
    """Group entries of `layout.DOCUMENT`, each of which has some of the `layout.ANSWER`s.

    links: [answers, 2], the hashes of each one's prompt and exchange.
    records: [documents], the number of each one's input record, in rising order.
    parents: [documents], the index of the longest other document that it continues, or else its own.
    continuations: [documents], the index of a document that begins with all of its tokens and that none continues.
    common: keys that are known to be common.
    """
    every = np.arange(len(documents))
    prompts = links[:, 0]
    last_answers = np.searchsorted(answers["document"], every, side="right") - 1
    by_last_prompt = np.lexsort([documents["hash"], answers["begin"][last_answers]])
    finals = _final_documents(records, continuations, by_last_prompt)
    endings = prompts[last_answers[finals]]
    if len(np.unique(endings)) == 1:  # with one prompt for all, only the answers can tell them apart
        endings = finals

    holders, keys = candidate_keys(documents, answers, links, parents)
    is_exchange = np.repeat([False, True, False], [len(links), len(links), len(keys) - 2 * len(links)])
    limit = np.clip(_COMMON_SHARE * len(np.unique(endings)), *_COMMON_BOUNDS)
    is_rare = _distinct_by_key(keys, endings[holders]) <= np.where(is_exchange, min(limit, _MAX_WITH_EXCHANGE), limit)
    last_prompts, last_exchanges = links[last_answers[np.diff(records, append=-1) != 0]].T
    stock = last_exchanges[_distinct_by_key(last_exchanges, last_prompts) > _MAX_ENDING_IN_EXCHANGE]
    is_kept = (keys != NO_KEY) & is_rare & ~np.isin(keys, np.append(common, stock))
    groups = _components(len(documents), np.append(holders[is_kept], every), np.append(keys[is_kept], -1 - finals))

    # The id is the hash of the shortest prompt, which is the same however the conversation is written down.
    named_by = np.flatnonzero(is_kept[: len(prompts)])
    candidates = np.append(prompts[named_by], documents["hash"][finals])
    lengths = np.append(answers["begin"][named_by], np.full(len(every), np.inf))
    order = np.lexsort([candidates, lengths])
    _, best = np.unique(groups[np.append(answers["document"][named_by], every)][order], return_index=True)
    ids = candidates[order][best][groups]

    table = np.stack([np.append(every, holders[is_kept]), np.append(ids, keys[is_kept])], axis=1)
    table = table[np.lexsort(table.T[::-1])]
    is_distinct = np.diff(table, axis=0, prepend=-1).any(1)
    return Conversations(ids, table[is_distinct].view(KEY)[:, 0], np.unique(keys[~is_kept & (keys != NO_KEY)]))


def joined(tables: Sequence[Conversations]) -> Conversations:
    """Put the documents of several splits, parts or stores end to end, and give one id to all that are linked."""
    ids = np.concatenate([table.ids for table in tables])
    keys = renumbered([table.keys for table in tables], [len(table.ids) for table in tables])
    groups = _components(len(ids), keys["document"], keys["key"])
    lowest = np.full(len(ids), np.iinfo(np.int64).max)
    np.minimum.at(lowest, groups, ids)
    return Conversations(lowest[groups], keys)


def renumbered(tables: Sequence[np.ndarray], counts: Sequence[int], column: str = "document") -> np.ndarray:
    """Join tables whose `column` counts from 0 in each, up to its count, so that it counts through all of them."""
    table = np.concatenate(tables)
    table[column] += np.repeat(np.cumsum([0, *counts[:-1]]), [len(each) for each in tables])
    return table


def entries_of(table: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Return a table's entries about these documents, numbered by their place among them. The indices rise."""
    entries = table[np.isin(table["document"], documents)]
    entries["document"] = np.searchsorted(documents, entries["document"])
    return entries


def shuffle_keys(ids: np.ndarray, seed: int) -> np.ndarray:
    """Return a number for each id, by which they sort into a random order that does not depend on the other ids."""
    return np.array([xxhash.xxh3_64_intdigest(value.to_bytes(8), seed) for value in ids.tolist()], np.uint64)


def repeats(answers: np.ndarray, supervised: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Mark all copies of each `layout.ANSWER` but one, or but one in each of the documents' `groups`.

    The copy that counts is in the document with the most `supervised` tokens. So of a log that repeats a growing
    conversation, only the last record need be read.
    """
    group = np.zeros(len(answers), int) if groups is None else groups[answers["document"]]
    order = np.lexsort([-supervised[answers["document"]], group, answers["hash"]])
    is_repeat = np.full(len(answers), False)
    is_repeat[order[1:]] = (np.diff(answers["hash"][order]) == 0) & (np.diff(group[order]) == 0)
    return is_repeat


def _final_documents(records: np.ndarray, continuations: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each document, find the last one of its record, or of a later record of the log that has that one too.

    order: the documents by the length of their last prompt, which grows with every turn.
    """
    ranks = order.argsort()
    record_ends = ranks[continuations[np.searchsorted(records, records, side="right") - 1]]
    later = np.arange(len(records))  # by rank
    np.maximum.at(later, ranks[continuations], record_ends)
    while not np.array_equal(later, later[later]):
        later = later[later]
    return order[later[record_ends]]


def _distinct_by_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each entry, count the different values that its key has in all entries."""
    _, key_numbers = np.unique(keys, return_inverse=True)
    distinct, value_numbers = np.unique(values, return_inverse=True)
    pairs, _ = np.unique(key_numbers * len(distinct) + value_numbers, return_counts=True)  # far faster with the counts
    return np.bincount(pairs // max(1, len(distinct)))[key_numbers]


def _components(documents: int, holders: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Number the groups of documents that keys link, from 0 up."""
    distinct, key_numbers = np.unique(keys, return_inverse=True)
    nodes = documents + len(distinct)
    from scipy.sparse import coo_array, csgraph  # slow to import, and every reader of a store imports this module

    links = coo_array((np.ones(len(keys), bool), (holders, documents + key_numbers)), shape=(nodes, nodes))
    return csgraph.connected_components(links, directed=False)[1][:documents]
