"""A store against the target's own forward pass."""

import torch

CPU = torch.device("cpu")
EXACT = {"codec": "bf16", "final_hidden": True, "device": "cpu"}


def assert_store_equals_forward_pass(store, model):
    """Against transformers' own outputs for each document alone."""
    embedding, head = store.embedding_and_head(CPU, torch.float32)
    count = 0
    for document in store.documents():
        with torch.no_grad():
            output = model(document.tokens[None], output_hidden_states=True)
            torch.testing.assert_close(embedding(document.tokens), model.get_input_embeddings()(document.tokens))
        shift = model.config.model_type != "mamba"  # its list leaves out the embedding
        expected = torch.stack([output.hidden_states[layer + shift][0] for layer in store.layers], dim=1)
        slack = 1e-4 * expected.square().mean(-1, keepdim=True).sqrt()  # float32 sums in another order
        assert ((document.hidden - expected).abs() <= expected.abs() * 2**-8 + slack).all()

        taught = document.loss_mask[1:]
        logits = output.logits[0, :-1][taught]
        logprobs, ids = logits.log_softmax(-1), document.teacher_ids[:-1][taught].long()
        tail = logprobs.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)
        stored = document.teacher_logprobs[:-1][taught].float()
        for top in (logprobs.gather(1, ids), logprobs.topk(ids.shape[1]).values):
            torch.testing.assert_close(stored, torch.cat([top, tail], 1), rtol=1e-3, atol=1e-3)
        assert not document.teacher_logprobs[:-1][~taught].any()
        assert (head(document.final_hidden[:-1][taught]) - logits).norm() < 0.01 * logits.norm()
        count += 1
    assert count
