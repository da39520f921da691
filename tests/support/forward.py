"""Comparing a store with the target's own forward pass."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from support.helpers import load_target, make_target

CPU = torch.device("cpu")
EXACT = {"codec": "bf16", "final_hidden": True, "device": "cpu"}


class OwnPass(NamedTuple):
    embedding: torch.Tensor  # [tokens, width]
    hidden: torch.Tensor  # [tokens, layers, width]
    logits: torch.Tensor  # [tokens, vocabulary]


@torch.no_grad()
def own_forward_pass(model, tokens, layers):
    """What transformers' own outputs give for one document, in the form in which engines hand it to a drafter."""
    model = getattr(model, "thinker", model)
    if "blip" in model.config.model_type:  # these demand an image
        model = model.language_model
    output = model(input_ids=tokens[None], output_hidden_states=True, use_cache=False)

    table = model.get_input_embeddings()
    embedding = F.embedding(tokens, table.weight) if hasattr(table, "embed_norm") else table(tokens)
    hidden = [_drafter_input(model, tokens, output.hidden_states, layer)[0] for layer in layers]
    return OwnPass(embedding, torch.stack(hidden, dim=1), output.logits[0])


def _drafter_input(model, tokens, hidden_states, layer):
    family = model.config.get_text_config().model_type
    if family in ("mamba", "falcon_mamba", "rwkv"):  # their lists leave out the embedding
        return hidden_states[layer]
    states = hidden_states[layer + 1]
    if family in ("deepseek_v4", "glm5_next_text"):
        return states.sum(2) / states.shape[2]
    if family.startswith("qwen4"):
        return _qwen4_attention_input(model.get_decoder().layers[layer + 1], states, tokens)
    return states


def _qwen4_attention_input(next_layer, streams, tokens):
    if getattr(next_layer, "ple", None) is not None:  # the layer first adds its embedding of n-grams
        streams = streams + next_layer.ple(streams, tokens[None], None)
    mixed, *_ = next_layer.attn_hyper_connection(streams)
    return mixed


@torch.no_grad()
def assert_store_equals_forward_pass(store, model, other_masks=False):
    """Check every stored array against transformers' own outputs for each document alone.

    other_masks: documents that share rows may learn different tokens of them.
    """
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    documents = list(store.documents())
    assert documents
    for document in documents:
        own = own_forward_pass(model, document.tokens, store.layers)
        torch.testing.assert_close(embedding(document.tokens), own.embedding)

        expected = own.hidden
        bfloat16_rounding = expected.abs() * 2**-8
        summation_order = 1e-4 * expected.square().mean(-1, keepdim=True).sqrt()
        assert ((document.hidden - expected).abs() <= bfloat16_rounding + summation_order).all()

        _assert_teacher_matches(document, own.logits[:-1], head)
        assert other_masks or not document.teacher_logprobs[:-1][~document.loss_mask[1:]].any()


def _assert_teacher_matches(document, all_logits, head):
    taught = document.loss_mask[1:]
    logits = all_logits[taught]
    logprobs = logits.log_softmax(-1)
    ids = document.teacher_ids[:-1][taught].long()
    tail = logprobs.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    stored = document.teacher_logprobs[:-1][taught].float()
    # The stored values must be those of the stored ids, and also the highest ones.
    for top in (logprobs.gather(1, ids), logprobs.topk(ids.shape[1]).values):
        torch.testing.assert_close(stored, torch.cat([top, tail], 1), rtol=1e-3, atol=1e-3)
    assert (head(document.final_hidden[:-1][taught]) - logits).norm() < 0.01 * logits.norm()


def slow_forgetting_hybrid(folder):
    """Gated DeltaNet layers that forget slowly, so that a wrong state would reach far."""
    model = load_target(make_target(folder, "qwen3_5_text", tokenizer=False))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4.0)
    model.save_pretrained(folder)
    return folder


def delta_rule_by_token(q, k, v, g, beta, initial_state, output_final_state, chunk_indices, cu_seqlens, cu_seqlens_cpu):
    """The recurrence itself, under the names that flash-linear-attention gives its arguments."""
    assert all(each.is_contiguous() for each in (q, k, v)) and torch.equal(cu_seqlens, cu_seqlens_cpu)
    if chunk_indices is not None:
        first_tokens = [token for start, end in pairwise(cu_seqlens.tolist()) for token in range(start, end, 64)]
        assert (cu_seqlens[chunk_indices[:, 0]] + 64 * chunk_indices[:, 1]).tolist() == first_tokens
    repeats = v.shape[2] // k.shape[2]
    q = q[0].repeat_interleave(repeats, dim=1)
    k = k[0].repeat_interleave(repeats, dim=1)
    outputs = []
    finals = []
    for number, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = torch.zeros(v.shape[2], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state[number]
        for t in range(start, end):
            state = state * g[0, t].exp()[:, None, None]
            surprise = v[0, t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[0, t], k[t], surprise)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[-1] ** 0.5)
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals) if output_final_state else None
