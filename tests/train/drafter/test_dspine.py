"""DSpine's transfer space, loss and config. tests/vllm compares its drafts with those of vLLM's module."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from dflash_shared import DFlashError
from dflash_train.data.batches import Batches
from dflash_train.drafter import dspine
from dflash_train.training.step import Trainer
from dflash_train.weights.loading import load_drafter
from support.helpers import SMALL_DRAFTER, resolved, train
from support.outside_models import shaken

pytestmark = pytest.mark.usefixtures("no_estimate")
CPU = torch.device("cpu")


def test_the_codebook_is_a_whitened_pca_of_the_lm_heads_directions(store, monkeypatch):
    monkeypatch.setattr(dspine, "_ROWS_AT_ONCE", 37)
    trainer = Trainer(store, resolved(store, drafter="dspine", rank=5), CPU)
    directions = F.normalize(trainer.lm_head.weight).double().numpy()
    whitened, _, axes = np.linalg.svd(directions - directions.mean(0), full_matrices=False)
    expected = F.normalize(torch.from_numpy(whitened[:, :10]).float())
    ours = trainer.drafter.transfer_codebook.float()
    torch.testing.assert_close(ours @ ours.T, expected @ expected.T, atol=0.02, rtol=0)  # an axis may point either way
    readout = trainer.drafter.injection.readouts[1].weight.detach().numpy()
    np.testing.assert_allclose(readout.T @ readout, axes[:10].T @ axes[:10], atol=1e-3)


def injected(drafter, layer, x, sender_tokens):
    """One slot at a time. A slot whose token is not among `sender_tokens` sends its guess."""
    parts = drafter.injection
    guesses = F.normalize(parts.readouts[layer](x), dim=-1)
    length = guesses.shape[-1] ** 0.5
    slots = [x[:, 0]]
    for slot in range(1, x.shape[1]):
        is_known = slot - 1 < sender_tokens.shape[1]
        sent = drafter.transfer_codebook[sender_tokens[:, slot - 1]].float() if is_known else guesses[:, slot - 1]
        gate = parts.receiver_gate(length * guesses[:, slot]) + parts.predecessor_gate(length * sent) + parts.gate_bias
        update = parts.writes[layer](gate.sigmoid() * parts.message(length * sent))
        slots.append(x[:, slot] + x[:, slot].square().mean(1, keepdim=True).sqrt() * update)
    return torch.stack(slots, 1), guesses


@pytest.mark.parametrize("train_vocab", [0, 150])
def test_the_loss_and_its_gradients_equal_plain_autograd(store, train_vocab, monkeypatch):
    settings = resolved(store, drafter="dspine", rank=8, loss="ce", noise_start=0, train_vocab=train_vocab)
    trainer = Trainer(store, settings, CPU)
    drafter = shaken(trainer.drafter)
    (row,) = Batches(store, settings)(1)
    tokens, labelled = row.blocks.tokens, row.blocks.labelled
    ours = trainer.forward(1, row).loss[labelled]

    def plain_loss(x, layers, _blocks):
        x, first_guesses = injected(drafter, 0, layers[0](x), tokens[:, :1])
        x = layers[1](x)
        first, second_guesses = injected(drafter, 1, x, tokens[:, :1])
        refined, _ = injected(drafter, 1, x, tokens)
        loss = 0
        for hidden in (first, refined):
            logits = trainer.lm_head(drafter.norm(hidden[labelled]))
            logits = logits[:, row.vocabulary] + row.multiplicity.log() if train_vocab else logits
            loss += F.cross_entropy(logits, row.labels, reduction="none")
        for guesses in (first_guesses, second_guesses):
            loss += 0.5 * (1 - (guesses * drafter.transfer_codebook[tokens]).sum(2))[labelled]
        return loss

    monkeypatch.setattr(drafter, "through_layers", plain_loss)
    expected = drafter(torch.cat([each.hidden for each in row.documents]), row.blocks, trainer.embedding)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(loss.mean(), list(drafter.parameters())) for loss in (ours, expected)]
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_an_export_is_causal_and_speculators_layout_of_it_loads_alike(store, tmp_path):
    train(
        "run",
        store=store.path,
        out=tmp_path / "r",
        steps=1,
        drafter="dspine",
        rank=8,
        **SMALL_DRAFTER | {"head_dim": 32},
    )
    train("export", tmp_path / "r", out=tmp_path / "d")
    ours = load_drafter(tmp_path / "d").drafter
    config = json.loads((tmp_path / "d/config.json").read_text())
    own = config["dflash_config"]
    assert (config["architectures"], config["is_causal"]) == (["DSpineDraftModel"], True)
    assert (own["transfer_dim"], own["message_dim"], own["transition_top_k"]) == (16, 8, 16)
    assert "block_size" not in own  # with which vLLM would refuse fewer speculative tokens
    assert "it has no dspine" in train.refusal("export", tmp_path / "r", out=tmp_path / "x", engine="llama.cpp")

    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "rope_parameters", "rms_norm_eps"]
    theirs = {"speculators_model_type": "dspine", "transformer_layer_config": {name: config[name] for name in names}}
    theirs |= {"aux_hidden_state_layer_ids": [layer + 1 for layer in own.pop("target_layer_ids")], "block_size": 4}
    theirs |= own | {"curriculum_probability": 0.5, "embedding_loss_beta": 0.5, "block_causal_attention": True}
    (tmp_path / "d/config.json").write_text(json.dumps(theirs))
    weights = load_file(tmp_path / "d/model.safetensors")
    weights["transfer_embeddings"] = weights.pop("transfer_codebook")
    save_file(weights, tmp_path / "d/model.safetensors")
    loaded = load_drafter(tmp_path / "d").drafter
    assert loaded.config == ours.config
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict())

    (tmp_path / "d/config.json").write_text(json.dumps(theirs | {"known_anchor_injection": False}))
    with pytest.raises(DFlashError, match="known_anchor_injection False, which is not supported"):
        load_drafter(tmp_path / "d")
