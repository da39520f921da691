"""Against other projects' code: PyPI `dflash` decodes with our export, and SpecForge computes our loss."""

import pytest
import torch
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel, OnlineDSparkModel
from specforge.modeling.draft.dflash import DFlashDraftModel
from specforge.modeling.draft.dspark import DSparkDraftModel
from transformers import Qwen3Config

from dflash_shared import open_store
from dflash_train.data.batches import make_sequence
from dflash_train.data.blocks import anchor_candidates, make_blocks
from dflash_train.training.step import Trainer
from dflash_train.weights.loading import adapted_to_store, load_drafter
from dflash_train.weights.published import to_published
from support.helpers import SMALL_DRAFTER, chat, extract, load_target, make_target, resolved, train, write_rows
from support.live import compare_with_replay, load_outside
from support.outside_models import assert_same_gradients, shaken

pytestmark = pytest.mark.usefixtures("no_estimate")

CPU = torch.device("cpu")
SLIDING = {"sliding_layers": 1, "sliding_window": 6}
OWN_SIZES = {"num_heads": 6, "num_kv_heads": 2, "rope_theta": 500}


@pytest.mark.parametrize("shape", ["full", "sliding", "dflash2"])
@pytest.mark.slow
def test_live_decoding_is_greedy_and_accepts_what_replay_does(own_answers, learned, target, shape, tmp_path):
    run = learned if shape == "full" else tmp_path / "r"
    flags = SMALL_DRAFTER | {"store": own_answers.path, "out": run, "lr": 1e-2, "loss": "ce", "eval_every": 0}
    if shape == "sliding":
        train("run", steps=120, **flags | SLIDING | OWN_SIZES | {"optimizer": "muon"})
    if shape == "dflash2":  # from a trained backbone, a few steps give the convolutions and the selector an effect
        train("run", steps=40, drafter="dflash2", init=learned, **flags)
    train("export", run, out=tmp_path / "d")
    counts = compare_with_replay(tmp_path / "d", load_target(target), own_answers, own_answers.documents("val"))
    assert counts["same_output"] == counts["same_as_stored"] == counts["documents"] == 12
    assert counts["tokens"] > 1.15 * counts["steps"]  # a drafter that accepts nothing would prove nothing
    assert counts["agreeing_steps"] >= 0.98 * counts["steps"]
    for drafter in (run, tmp_path / "d"):
        reported = train.json("eval", drafter, store=own_answers.path)["acceptance_length"]
        assert reported == pytest.approx(counts["tokens"] / counts["steps"], rel=0.02)


@pytest.fixture(scope="module", params=["llama", "gemma2", "granite", "phi"])
def family_store(request, tmp_path_factory):
    """A store of one conversation, from a target of each family."""
    folder = tmp_path_factory.mktemp(request.param)
    data = write_rows(folder / "d.jsonl", [chat("a question", "and an answer")])
    extract("run", model=make_target(folder / "model", request.param), data=data, store=folder / "s")
    return open_store(folder / "s")


@pytest.mark.parametrize("window", [3, 6])
def test_the_export_gives_the_runs_logits_in_pypi_dflash(family_store, window, tmp_path):
    store = family_store
    flags = SMALL_DRAFTER | SLIDING | OWN_SIZES | {"sliding_window": window, "steps": 10, "lr": 1e-2}
    train("run", store=store.path, out=tmp_path / "r", **flags)
    train("export", tmp_path / "r", out=tmp_path / "d")

    target = load_target(store.manifest.target.model)
    outside = load_outside(tmp_path / "d")
    (document,) = store.documents()
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    anchor = 33
    assert outside.config.dflash_config.get("input_embedding_scale", 1) == 1  # vLLM and SGLang would ignore another
    block = torch.tensor([[document.tokens[anchor], *[outside.mask_token_id] * 3]])
    hidden = outside(
        position_ids=torch.arange(anchor + 4)[None],
        noise_embedding=target.get_input_embeddings().weight[block],
        target_hidden=document.hidden[None, :anchor].flatten(2),
    )
    expected = outside.compute_logits(hidden, target.lm_head)
    for name, tolerance in (("d", 1e-5), ("r", 2e-2)):  # the run's weights are not yet rounded to bfloat16
        blocks = make_blocks([document], [torch.tensor([anchor])], 4)
        ours = head(adapted_to_store(load_drafter(tmp_path / name), store, name)(document.hidden, blocks, embedding))
        assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("shape", [{}, SLIDING | OWN_SIZES], ids=["full", "sliding"])
@pytest.mark.parametrize(("weighting", "loss_type"), [("decay", "dflash"), ("streak", "dpace")])
def test_cross_entropy_and_its_gradients_equal_specforges(own_answers, target, shape, weighting, loss_type):
    settings = resolved(own_answers, loss="ce", weighting=weighting, gamma=2.5, noise_start=0, **shape)
    trainer, model = Trainer(own_answers, settings, CPU), load_target(target)
    torch.manual_seed(0)
    for parameter in trainer.drafter.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    config = Qwen3Config(**to_published(trainer.drafter.config, own_answers.manifest.target))
    config._attn_implementation = "sdpa"
    theirs = DFlashDraftModel(config)
    theirs.load_state_dict(trainer.drafter.served_weights())
    options = {"block_size": 4, "attention_backend": "sdpa", "loss_decay_gamma": 2.5, "loss_type": loss_type}
    online = OnlineDFlashModel(theirs, model.lm_head, model.model.embed_tokens, settings.mask_token_id, **options)

    # SpecForge has a padded row for each document. Allowed 512 anchors, it takes every candidate.
    documents = [own_answers.read("train", index, settings.layers) for index in range(3)]
    fields = zip(*[(each.tokens, each.hidden.flatten(1), each.loss_mask.float()) for each in documents], strict=True)
    expected, _, _ = online(*(torch.nn.utils.rnn.pad_sequence(list(field), batch_first=True) for field in fields))
    result = trainer.forward(
        1, make_sequence(documents, [anchor_candidates(each.loss_mask) for each in documents], settings)
    )
    # Its D-PACE divides by the number of documents, where we always divide by the weights.
    ours = (result.loss * result.weight).sum() / (result.weight.sum() if weighting == "decay" else 3)

    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    (ours + expected).backward()
    assert_same_gradients(trainer.drafter, theirs, tolerance=1e-4)


def test_dsparks_published_loss_and_its_gradients_equal_specforges(store, target):
    recipe = {"loss": "l1", "ce_share": 0.1, "teacher": "exact", "weighting": "decay", "gamma": 4}
    settings = resolved(store, drafter="dspark", rank=8, noise_start=0, **recipe)
    trainer = Trainer(store, settings, CPU)
    shaken(trainer.drafter)
    keys = to_published(trainer.drafter.config, store.manifest.target)
    own_keys = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
    keys["dflash_config"] |= {name: keys[name] for name in own_keys}  # SpecForge looks for them there
    config = Qwen3Config(**keys)
    config._attn_implementation = "sdpa"
    theirs = DSparkDraftModel(config)
    theirs.load_state_dict(trainer.drafter.served_weights())
    model = load_target(target)
    model.lm_head.weight.data = trainer.lm_head.weight[:, :-8].clone()  # as rounded in the store
    model.model.embed_tokens.weight.data = trainer.embedding.weight
    options = {"block_size": 4, "attention_backend": "sdpa", "loss_decay_gamma": 4}
    online = OnlineDSparkModel(theirs, model.lm_head, model.model.embed_tokens, settings.mask_token_id, **options)

    document = store.documents("train")[0]
    inputs = document.tokens, document.hidden.flatten(1), document.loss_mask.float(), document.final_hidden.float()
    expected, _, _ = online(*(tensor[None] for tensor in inputs))
    result = trainer.forward(1, make_sequence([document], [anchor_candidates(document.loss_mask)], settings))
    ours = (result.loss * result.weight).sum() / result.weight.sum()

    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    (ours + expected).backward()
    assert_same_gradients(trainer.drafter, theirs, tolerance=1e-3)
