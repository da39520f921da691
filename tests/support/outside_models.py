"""speculators' own drafters with random weights, and a call of them on one of our documents."""

from unittest import mock

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.dflash import core
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import Qwen3Config

from support.helpers import VOCAB, WIDTH

KINDS = {"dflash": core.DFlashDraftModel, "dspark": DSparkDraftModel, "dflash2": DFlash2DraftModel}


def layer_config(sliding=False, **more):
    kinds = ["full_attention", "sliding_attention" if sliding else "full_attention"]
    sizes = {"hidden_size": WIDTH, "intermediate_size": 40, "num_attention_heads": 6, "num_key_value_heads": 3}
    sizes |= {"head_dim": 16, "vocab_size": VOCAB, "num_hidden_layers": 2, "rms_norm_eps": 1e-3}
    config = Qwen3Config(layer_types=kinds, use_sliding_window=sliding, sliding_window=200, **sizes | more)
    config._attn_implementation = "sdpa"
    return config


def shaken(model):
    """Give the model large random weights, so that every part of it has an effect."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn(parameter.shape) * 0.2 + ("norm" in name)
    return model


def speculator(kind, store, folder, sliding=False, **options):
    """Build one of speculators' drafters for the store's target, and let it save itself in the folder."""
    verifier = VerifierConfig(name_or_path=store.manifest.target.model, architectures=["LlamaForCausalLM"])
    proposal = {
        "proposal_methods": [GreedyTokenProposalConfig(speculative_tokens=3)],
        "default_proposal_method": "greedy",
    }
    config = KINDS[kind].config_class(
        transformer_layer_config=layer_config(sliding),
        speculators_config=SpeculatorsConfig(algorithm=kind, verifier=verifier, **proposal),
        aux_hidden_state_layer_ids=[layer + 1 for layer in store.layers],
        **{"block_size": 4, "mask_token_id": 3, "draft_vocab_size": VOCAB} | options,
    )
    model = shaken(KINDS[kind](config))
    embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    tokens = torch.arange(VOCAB - config.draft_vocab_size, VOCAB)
    if len(tokens) < VOCAB:
        model.d2t.fill_(VOCAB - len(tokens))
    model.embed_tokens.weight.data = embedding.weight
    model.lm_head.weight.data = head.weight[tokens]
    model.verifier_lm_head.weight.data = head.weight[tokens]
    model.save_pretrained(folder)
    model.verifier_norm = torch.nn.Identity()  # the store has the head's input, which is already normed
    return model


def called(method, document, anchors, loss=None, **options):
    """Call a method of speculators' drafter on a batch of this one document, with these anchors and no others."""
    states = document.hidden.flatten(1)
    document_ids = torch.zeros_like(document.tokens)
    inputs = states, document.tokens, document.loss_mask.float(), document.final_hidden.float(), document_ids
    chosen = anchors, torch.ones_like(anchors, dtype=torch.bool)
    if loss:
        options["loss_config"] = resolve_loss_config(loss, "eager")
        options["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
    with mock.patch.object(core, "select_anchors", lambda *_: chosen), torch.compiler.set_stance("force_eager"):
        return method(*(tensor[None] for tensor in inputs), max_anchors=len(anchors), **options)


def assert_same_gradients(ours, theirs, tolerance):
    for name, parameter in ours.named_parameters():
        expected = theirs.get_parameter(name).grad
        if name == "fc.weight":  # theirs has our scale of the inputs folded in
            expected = expected * ours.input_scale.flatten()
        assert (parameter.grad - expected).norm() < tolerance * expected.norm(), name
