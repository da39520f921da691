from itertools import pairwise, product

import pytest
import torch

from dflash_train.data.blocks import make_blocks
from dflash_train.evaluation.matching import match_document, prefix_places
from dflash_train.weights.loading import load_drafter
from support.helpers import load_target, train

CPU = torch.device("cpu")


def ranked_prefixes(log_probabilities, choices):
    """Every prefix of the slots' choices, the most probable first."""
    scores = {}
    for depth in range(1, len(choices) + 1):
        for prefix in product(*choices[:depth]):
            scores[prefix] = scores.get(prefix[:-1], 0) + log_probabilities[depth - 1][prefix[-1]]
    return sorted(scores, key=lambda prefix: (-scores[prefix], len(prefix)))


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_equals_a_brute_force_search(seed):
    torch.manual_seed(seed)
    slots, vocabulary, most = 1 + seed % 4, 2 + seed % 5, 1 + seed * 3
    log_probabilities = (torch.randn(slots, vocabulary) * (1 + seed % 3)).log_softmax(1)
    order = ranked_prefixes(log_probabilities.tolist(), [range(vocabulary)] * slots)
    answers = list(product(range(vocabulary), repeat=slots))
    places = prefix_places(log_probabilities[:, None].expand(-1, len(answers), -1), torch.tensor(answers), most)
    expected = [[min(order.index(answer[: depth + 1]), most) for depth in range(slots)] for answer in answers]
    assert places.clamp(max=most).tolist() == expected


@pytest.mark.parametrize("budget", [1, 2, 3, 5, 9])
def test_ties_never_make_a_tree_larger_than_its_budget_or_lose_a_certain_token(budget):
    log_probabilities = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0], [1.0, 0, 0], [0.4, 0.4, 0.2]]).clamp(min=1e-9).log()
    answers = list(product(range(3), repeat=4))
    places = prefix_places(log_probabilities[:, None].expand(-1, len(answers), -1), torch.tensor(answers), budget)
    tree = {answers[row][: depth + 1] for row, depth in (places < budget).nonzero().tolist()}
    assert (0,) in tree and len(tree) <= budget
    assert all(node[:-1] in tree for node in tree - {(0,)})


def verified_length(target, context, tree):
    """One pass of the target over the whole tree, then a walk down it by the target's own choices."""
    size = len(context)
    sees = torch.ones(size + len(tree), size + len(tree)).tril().bool()
    sees[size:, size:] = torch.tensor([[node[: len(other)] == other for other in tree] for node in tree])
    tokens = torch.cat([context, torch.tensor([node[-1] for node in tree])])
    positions = torch.tensor([*range(size), *(size - 1 + len(node) for node in tree)])
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
    chosen = target(tokens[None], attention_mask=mask, position_ids=positions[None]).logits[0].argmax(1).tolist()
    path = (chosen[size - 1],)
    while path in tree:
        path += (chosen[size + tree.index(path)],)
    return len(path) - 1


@torch.no_grad()
def test_tree_replay_equals_verification_by_the_target_and_grows_with_the_budget(own_answers, learned, target):
    drafter, (embedding, head) = load_drafter(learned).drafter, own_answers.embedding_and_lm_head(CPU, torch.float32)
    model, budgets, gained = load_target(target), [1, 3, 12], 0
    for document in list(own_answers.documents("val"))[:3]:
        matches = match_document(drafter, document, document.hidden, embedding, head, budgets)
        matched, chain = matches.trees, matches.chain
        assert matched[1] == [min(each, 1) for each in chain]
        for smaller, larger in pairwise(budgets):
            assert all(a <= b for a, b in zip(matched[smaller], matched[larger], strict=True))
        for anchor in range(int(document.loss_mask.int().argmax()), len(document.tokens) - 4, 2):
            blocks = make_blocks([document], [torch.tensor([anchor])], 4)
            slots = head(drafter(document.hidden, blocks, embedding))[0, 1:].log_softmax(1)
            order = ranked_prefixes(slots.tolist(), slots.topk(12).indices.tolist())
            for budget in budgets:
                assert matched[budget][anchor] == verified_length(model, document.tokens[: anchor + 1], order[:budget])
            gained += matched[12][anchor] > chain[anchor]
    assert gained >= 5


def test_eval_reports_each_budget_with_its_speed_up(own_answers, learned):
    flags = {"store": own_answers.path, "draft_cost": 0.25, "verify_cost": 1.25}
    both, one = (train.json("eval", learned, tree_budget=budgets, **flags) for budgets in ("32,4", 4))
    small, large = both["trees"]
    assert (small["budget"], small["acceptance_length"]) == (4, one["tree_acceptance_length"])
    assert both["tree_acceptance_length"] == large["acceptance_length"] > both["acceptance_length"]
    assert [each["speed_up"] for each in (both, large)] == [each["acceptance_length"] / 1.5 for each in (both, large)]
    assert both["top_k_accuracy"]["16"][0] > both["top_k_accuracy"]["1"][0] > 0
    assert "with a tree of 4:" in train("eval", learned, tree_budget=4, **flags)
    assert "--tree-budget '0'" in train.refusal("eval", learned, tree_budget=0, **flags)
