"""LiLiCorr, against a reference that takes one block at a time and is built of torch's stock modules."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from dflash_shared import open_store
from dflash_train.data.batches import Batches, make_sequence
from dflash_train.drafter.lilicorr import sizes_of
from dflash_train.drafter.model import BlockOutputs
from dflash_train.optim.optimizers import matrix_names
from dflash_train.run.resolve import drafter_config, resolve
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer
from dflash_train.weights.loading import load_drafter
from dflash_train.weights.published import for_smaller_embedding
from support.helpers import SMALL_DRAFTER, WIDTH, resolved, results, train
from support.outside_models import shaken

pytestmark = pytest.mark.usefixtures("no_estimate")

CPU = torch.device("cpu")
K = 8


def plain_scores(reranker, tokens, logprobs, hidden, context):
    """Return one block's score of candidate j in a slot after candidate i of the slot before, as a function."""
    nodes = [(slot, place) for slot in range(len(hidden)) for place in range(K)]
    rows = []
    for slot, place in nodes:
        own = logprobs[slot, place]
        features = torch.cat([torch.stack([own, own.exp(), own - logprobs[slot].max()]), torch.zeros(2)])
        features = features + torch.tensor([0, 0, 0, place / (K - 1), place == 0])
        row = reranker.token_proj(tokens[slot, place]) + reranker.pass_hidden_proj(hidden[slot])
        row = row + reranker.feature_mlp(reranker.feature_norm(features))
        rows.append(row + reranker.slot_embedding[0, 0, slot, 0] + reranker.rank_embedding[0, 0, 0, place])
    x = torch.stack(rows)

    distances = torch.tensor([[query - key for key, _ in nodes] for query, _ in nodes])
    middle = reranker.relative_slot_bias.shape[1] // 2
    bias = reranker.relative_slot_bias[:, middle + distances]
    bias = torch.where(distances == 0, bias + reranker.same_slot_bias.view(-1, 1, 1), bias)
    stock = torch.nn.MultiheadAttention(x.shape[1], len(bias))
    for layer in reranker.layers:
        normed = layer.attn_norm(x)
        weights = dict(layer.attn.named_parameters())
        x = x + torch.func.functional_call(stock, weights, (normed, normed, normed), {"attn_mask": bias})[0]
        x = x + layer.mlp.down_proj(F.silu(layer.mlp.up_proj(layer.mlp_norm(x))))
    x = reranker.output_norm(x)

    anchor = torch.zeros(x.shape[1]) if context is None else reranker.anchor_norm(reranker.context_proj(context))
    mixed = F.silu(reranker.factor_input_proj(torch.cat([x, anchor.expand_as(x), x * anchor], 1))).view(
        -1, K, x.shape[1]
    )

    def scores(slot, before):
        outgoing = reranker.out_head(mixed[slot - 1, before]) if slot else reranker.anchor_out_head(anchor)
        return 8 * F.cosine_similarity(outgoing[None], reranker.in_head(mixed[slot]))

    return scores


def plain_lattices(trainer, row):
    """Yield each block's logits, candidates and scores. The candidates are rows of the row's head."""
    drafter, blocks = trainer.drafter, row.blocks
    states = torch.cat([each.hidden for each in row.documents])
    vocabulary = torch.arange(len(trainer.lm_head.weight)) if row.vocabulary is None else row.vocabulary
    multiplicity = torch.ones(len(vocabulary)) if row.multiplicity is None else row.multiplicity
    contexts = drafter.context(states)
    for anchor, hidden in zip(blocks.anchors, drafter(states, blocks, trainer.embedding)[:, 1:], strict=True):
        logits = hidden @ trainer.lm_head.weight[vocabulary].T  # with no scale or cap, as engines have it
        top, candidates = logits.topk(K)
        logprobs = top - (logits + multiplicity.log()).logsumexp(1, keepdim=True)
        total = logprobs.logsumexp(1, keepdim=True)
        logprobs = logprobs - total + total.detach().clamp(max=0)
        context = contexts[anchor - 1] if blocks.positions[anchor] else None
        tokens = trainer.embedding.weight[vocabulary[candidates]]
        yield logits, candidates, plain_scores(drafter.lilicorr, tokens, logprobs, hidden, context)


def teachers_logits(trainer, row, number):
    """For one labelled slot, over the row's head. A token outside the top k gets the last of the top k's."""
    if "final_hidden" in row.teacher:
        return trainer.forward.lm_head(row.teacher["final_hidden"][number][None])[0]
    ids = row.teacher["teacher_ids"][number].long()
    logprobs = row.teacher["teacher_logprobs"][number, :-1].float()
    is_kept = logprobs > -1000
    logits = torch.full((len(trainer.lm_head.weight),), logprobs[is_kept].min())
    return logits.index_copy(0, ids[is_kept], logprobs[is_kept])


def plain_reranker_loss(trainer, row):
    terms = []
    first_label = 0
    for (_, candidates, scores), labelled in zip(plain_lattices(trainer, row), row.blocks.labelled, strict=True):
        before = None
        for slot in range(labelled.sum()):
            label = row.labels[first_label + slot]
            if label not in candidates[slot]:
                break
            place = candidates[slot].tolist().index(label)
            chances = scores(slot, before).softmax(0)
            terms.append(-chances[place].log())
            if row.teacher:
                liking = teachers_logits(trainer, row, first_label + slot)
                terms[-1] = terms[-1] + chances @ (liking[label] - liking[candidates[slot]]).relu()
            before = place
        first_label += int(labelled.sum())
    assert len(row.blocks.anchors) < len(terms) < first_label  # some blocks go on, and some break off
    return 0.25 * torch.stack(terms).mean()


def half_trained(store, start, **changes):
    """A LiLiCorr with the layers of a DFlash that has learned, and a reranker of large random weights."""
    start = load_drafter(start).drafter
    asked = {"drafter": "lilicorr", "noise_start": 0, "max_anchors": 12, "token_budget": 256} | changes
    settings = resolve(TrainSettings(store=store.path, out="-", **asked), store, start.config)
    trainer = Trainer(store, settings, CPU, start=start)
    shaken(trainer.drafter.lilicorr)
    return trainer


@pytest.mark.parametrize(
    ("changes", "head_changes"),
    [
        ({"loss": "ce", "rank": WIDTH}, {}),
        ({"loss": "kl", "train_vocab": 80, "convolutions": True}, {}),
        ({"loss": "kl", "train_vocab": 200}, {"scale": 0.5, "cap": 3.0}),
        ({"loss": "kl", "teacher": "exact"}, {}),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_equal_the_references(own_answers, learned, changes, head_changes, monkeypatch):
    is_exact = changes.pop("teacher", None)
    trainer = half_trained(own_answers, learned, **changes)
    trainer.forward.lm_head = replace(trainer.lm_head, **head_changes)
    (row,) = Batches(own_answers, trainer.settings)(1)
    if is_exact:  # this store has no final states, so random ones stand in
        row = replace(row, teacher={"final_hidden": torch.randn(len(row.labels), WIDTH)})
    assert not row.blocks.labelled[:, -1].all()  # a block runs past its answer's end

    def weighted_mean():
        result = trainer.forward(1, row)
        return (result.loss * result.weight).sum() / result.weight.sum()

    ours = weighted_mean()
    monkeypatch.delattr(type(trainer.drafter), "losses")  # which leaves DFlash's
    expected = weighted_mean() + plain_reranker_loss(trainer, row)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)

    names, weights = zip(*trainer.drafter.named_parameters(), strict=True)
    gradients = zip(names, torch.autograd.grad(ours, weights), torch.autograd.grad(expected, weights), strict=True)
    for name, one, other in gradients:
        assert (one - other).norm() < 1e-3 * other.norm(), name


def lattice_of(drafter, row, embedding, head):
    states = torch.cat([each.hidden for each in row.documents])
    outputs = BlockOutputs(drafter(states, row.blocks, embedding), row.blocks, states, embedding)
    return drafter.drafting(outputs, head).lattice


def row_from_first_tokens(store, settings):
    """The second document's first block has no context, though another document's token comes before it."""
    documents = list(store.documents("val"))[:2]
    return make_sequence(documents, [torch.tensor([0, 1, 20, 30])] * 2, settings)


@torch.no_grad()
def test_drafted_tokens_equal_the_references(own_answers, learned):
    trainer = half_trained(own_answers, learned)
    row = row_from_first_tokens(own_answers, trainer.settings)
    lattice = lattice_of(trainer.drafter, row, trainer.embedding, trainer.lm_head)
    paths = []
    for block, (logits, candidates, scores) in enumerate(plain_lattices(trainer, row)):
        before = 0
        paths.append([])
        for slot in range(3):
            share = logits[slot].softmax(0)[candidates[slot]].sum()
            torch.testing.assert_close(
                lattice.steps[block, slot, before].exp(), share * scores(slot, before).softmax(0)
            )
            before = scores(slot, before).argmax()
            paths[-1].append(int(candidates[slot, before]))
    assert lattice.greedy_path().tolist() == paths != lattice.tokens[:, :, 0].tolist()


@torch.no_grad()
def test_an_export_for_an_embedding_without_its_scale_drafts_the_same(own_answers, learned):
    trainer = half_trained(own_answers, learned)
    row = row_from_first_tokens(own_answers, trainer.settings)
    trained = lattice_of(trainer.drafter, row, replace(trainer.embedding, scale=8.0), trainer.lm_head)
    served = lattice_of(for_smaller_embedding(trainer.drafter, 8.0), row, trainer.embedding, trainer.lm_head)
    torch.testing.assert_close(served.steps, trained.steps, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rank", [1, WIDTH, 48])
@torch.no_grad()
def test_a_new_reranker_takes_each_slots_likeliest_token(store, rank):
    trainer = Trainer(store, resolved(store, drafter="lilicorr", rank=rank), CPU)
    (row,) = Batches(store, trainer.settings)(1)
    lattice = lattice_of(trainer.drafter, row, trainer.embedding, trainer.lm_head)
    assert (lattice.steps[..., :1] > lattice.steps[..., 1:]).all()


def test_a_seed_gives_dflashs_layers_and_muon_also_takes_the_rerankers_matrices(store):
    plain = Trainer(store, resolved(store), CPU).drafter
    drafter = Trainer(store, resolved(store, drafter="lilicorr"), CPU).drafter
    assert all(torch.equal(weight, drafter.get_parameter(name)) for name, weight in plain.named_parameters())
    added = set(matrix_names(drafter)) - set(matrix_names(plain))
    assert {"lilicorr.token_proj.weight", "lilicorr.layers.1.attn.in_proj_weight"} <= added
    assert not any(word in name for name in added for word in ("bias", "embedding", "norm"))


def test_a_large_target_gets_the_published_sizes(store):
    wide = open_store(store.path)
    target = wide.manifest.target.model_copy(update={"width": 4096})
    wide.manifest = wide.manifest.model_copy(update={"target": target})
    sizes = sizes_of(drafter_config(resolve(TrainSettings(store="-", out="-", drafter="lilicorr"), wide), target))
    assert (sizes.hidden_size, sizes.factor_dim, sizes.num_heads, sizes.num_layers) == (1024, 1024, 8, 2)


@pytest.fixture
def export(store, tmp_path):
    train("run", store=store.path, out=tmp_path / "r", steps=2, drafter="lilicorr", convolutions=True, **SMALL_DRAFTER)
    train("export", tmp_path / "r", out=tmp_path / "d")
    return tmp_path / "d"


def change_config(export, **changes):
    config = json.loads((export / "config.json").read_text())
    config["dflash_config"] |= changes
    (export / "config.json").write_text(json.dumps(config))


def test_a_run_starts_from_model_optimizers_export_and_keeps_its_sizes(store, export, tmp_path):
    ours = load_drafter(export).drafter
    assert ours.config == load_drafter(tmp_path / "r").drafter.config
    numbered = {"feature_norm": "feature_mlp.0", "feature_mlp.up_proj": "feature_mlp.1"}
    numbered |= {"feature_mlp.down_proj": "feature_mlp.3", ".mlp.up_proj": ".mlp.0", ".mlp.down_proj": ".mlp.2"}
    weights = load_file(export / "model.safetensors")
    for name in [name for name in weights if name.startswith("lilicorr.")]:
        for old, new in numbered.items():
            if old in name:
                weights[name.replace(old, new)] = weights.pop(name)
    save_file(weights, export / "model.safetensors")
    change_config(export, lilicorr_logit_scale=5.0)

    flags = {"store": store.path, "init": export, "steps": 1, "lr": 1e-12, "token_budget": 256, "max_anchors": 8}
    train("run", out=tmp_path / "again", **flags)
    again = load_drafter(tmp_path / "again").drafter
    torch.testing.assert_close(again.served_weights(), ours.served_weights())
    assert again.config.convolutions and sizes_of(again.config).logit_scale == 5
    assert "has --block-size 4, not 6" in train.refusal("run", out=tmp_path / "x", block_size=6, **flags)
    assert "has --convolutions" in train.refusal("run", out=tmp_path / "x", no_convolutions=True, **flags)


def test_a_config_that_gives_no_reranker_is_refused_by_its_key(store, export):
    change_config(export, lilicorr_vector_eps=None)
    assert "no valid lilicorr_vector_eps" in train.refusal("eval", export, store=store.path)
    change_config(export, lilicorr_vector_eps=1e-4, lilicorr_num_heads=3)
    assert "no valid lilicorr_num_heads" in train.refusal("eval", export, store=store.path)


def test_a_resumed_run_equals_an_unbroken_one(store, tmp_path):
    flags = SMALL_DRAFTER | {"drafter": "lilicorr", "convolutions": True, "optimizer": "muon", "eval_every": 0}
    train("run", store=store.path, out=tmp_path / "r", steps=4, checkpoint_every=2, log_every=1, **flags)
    unbroken = results(tmp_path / "r")
    shutil.rmtree(tmp_path / "r/checkpoints/step-0000004")
    assert "after step 2" in train.notes("run", config=tmp_path / "r/config.toml")
    assert results(tmp_path / "r") == unbroken


def test_convolutions_are_refused_for_another_kind(store, tmp_path):
    refusal = train.refusal("run", store=store.path, out=tmp_path / "r", convolutions=True)
    assert "--convolutions is only for --drafter lilicorr, not dflash" in refusal
