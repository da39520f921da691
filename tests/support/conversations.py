"""Logs whose conversations are known, and what a plan or a store makes of them."""

from collections import Counter
from itertools import groupby
from types import SimpleNamespace

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.plan import make_plan
from dflash_extract.plan.request import Destination, Request
from dflash_extract.settings import ExtractSettings
from support.helpers import write_rows


def planned(target, folder, rows, **settings):
    """Plan these rows. `ids` has each document's conversation, and `held` the held-out rows' numbers from 0."""
    data = [str(write_rows(folder / "rows.jsonl", rows))]
    settings = ExtractSettings(model=str(target), data=data, store=folder / "planned", plan_only=True, **settings)
    with data_files(settings) as files:
        request = Request(settings, files)
        with make_plan(request, Destination(request)) as plan:
            held = (plan.documents["val"]["line"] - 1).tolist()
            return SimpleNamespace(ids=plan.conversations.ids.tolist(), held=held, conversations=plan.conversations)


def random_log(rng, conversations, greeting=False):
    """Token rows in random order. A row goes on from a turn of an earlier one, copies it or answers it again.

    Some rows supervise only their last answer. With `greeting`, all begin with the same question and answer.
    """

    def words():
        return rng.choices(range(4, 260), k=rng.randint(3, 6))

    rows = []
    for _ in range(conversations):
        chats = [[([5, 6, 7], [8, 9])] * greeting + [(words(), words())]]
        for _ in range(rng.randrange(6)):
            turns = rng.choice(chats)
            chats.append(rng.choice([turns, [*turns, (words(), words())], [*turns[:-1], (turns[-1][0], words())]]))
        for turns in chats:
            first_learned = rng.choice([0, 0, len(turns) - 1])
            row = {"input_ids": [], "loss_mask": []}
            for number, (question, answer) in enumerate(turns):
                row["input_ids"] += question + answer
                row["loss_mask"] += [0] * len(question) + [int(number >= first_learned)] * len(answer)
            rows.append(row)
    return rng.sample(rows, len(rows))


def prompts_and_answers(tokens, mask):
    position = 0
    for is_supervised, run in groupby(mask):
        end = position + len(list(run))
        if is_supervised:
            yield tuple(tokens[:position]), tuple(tokens[position:end])
        position = end


def answers_of(documents):
    return {pair for each in documents for pair in prompts_and_answers(each.tokens.tolist(), each.loss_mask.tolist())}


def contents(store, split="all"):
    return Counter((each.source, *each.tokens.tolist(), *each.loss_mask.tolist()) for each in store.documents(split))
