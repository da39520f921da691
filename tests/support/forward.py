"""Comparing a store with the target's own forward pass."""

import torch

CPU = torch.device("cpu")
EXACT = {"codec": "bf16", "final_hidden": True, "device": "cpu"}


@torch.no_grad()
def assert_store_equals_forward_pass(store, model):
    """Check every stored array against transformers' own outputs for each document alone."""
    embedding, head = store.embedding_and_head(CPU, torch.float32)
    documents = list(store.documents())
    assert documents
    for document in documents:
        output = model(document.tokens[None], output_hidden_states=True)
        torch.testing.assert_close(embedding(document.tokens), model.get_input_embeddings()(document.tokens))

        first_layer = 0 if model.config.model_type == "mamba" else 1  # mamba's list leaves out the embedding
        expected = torch.stack([output.hidden_states[first_layer + layer][0] for layer in store.layers], dim=1)
        bfloat16_rounding = expected.abs() * 2**-8
        summation_order = 1e-4 * expected.square().mean(-1, keepdim=True).sqrt()
        assert ((document.hidden - expected).abs() <= bfloat16_rounding + summation_order).all()

        _assert_teacher_matches(document, output.logits[0, :-1], head)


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
    assert not document.teacher_logprobs[:-1][~taught].any()
    assert (head(document.final_hidden[:-1][taught]) - logits).norm() < 0.01 * logits.norm()
