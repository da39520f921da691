"""Live speculative decoding by PyPI `dflash`, compared with replay. Tests and benchmarks both use it."""

import json
import time
from collections import Counter

import dflash.model
import torch

from dflash_train.evaluation.matching import match_document
from dflash_train.evaluation.replay import VerifyingPass, walk
from dflash_train.weights.loading import adapted_to_store, load_drafter

dflash.model._cuda_time = time.perf_counter  # its own clock needs a GPU


def load_outside(export):
    (architecture,) = json.loads((export / "config.json").read_text())["architectures"]
    kind = getattr(dflash.model, architecture)
    drafter, report = kind.from_pretrained(export, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return drafter.eval()


def compare_with_replay(export, target, store, documents):
    """Decode live and by replay, and count where they agree. A document is a prompt and the target's greedy answer."""
    outside = load_outside(export)
    ours = adapted_to_store(load_drafter(export), store, "the export")
    embedding, head = store.embedding_and_lm_head(torch.device("cpu"), torch.float32)
    stops = store.manifest.target.stop_token_ids
    counts = Counter()
    for document in documents:
        start = int(document.loss_mask.int().argmax())
        end = len(document.tokens)
        prompt = document.tokens[None, :start]
        # A block more than is compared, because the decoder shrinks its last blocks.
        new_tokens = end - start + ours.config.block_size
        began = time.perf_counter()
        live = dflash.model.dflash_generate(outside, target, prompt, new_tokens, stops, return_stats=True)
        between = time.perf_counter()
        plain = target.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, do_sample=False
        )
        counts.update(documents=1, drafted_seconds=between - began, plain_seconds=time.perf_counter() - between)
        counts["same_output"] += torch.equal(live.output_ids, plain)
        counts["same_as_stored"] += torch.equal(live.output_ids[0, :end], document.tokens)

        matched = match_document(ours, document, document.hidden, embedding, head).chain
        counts["replay_steps"] += len(list(walk(document.loss_mask, matched)))
        # At the live anchors, since one near-tie would shift every later step of a separate walk.
        anchor = start
        for produced in live.acceptance_lengths:
            if anchor >= end - 1:
                break
            left = end - 1 - anchor
            agrees = VerifyingPass(anchor, matched[anchor], left).produced == min(produced, left)
            counts.update(steps=1, agreeing_steps=int(agrees), tokens=min(produced, left))
            anchor += produced
    return counts


def assisted_passes(target, drafter, document):
    """Count the target's passes after the prompt's in transformers' assisted generation of the stored answer."""
    prompt = document.tokens[None, ~document.loss_mask]
    passes = []
    options = {"attention_mask": torch.ones_like(prompt), "max_length": len(document.tokens), "do_sample": False}
    with target.register_forward_hook(lambda *_: passes.append(1)):
        output = target.generate(prompt, assistant_model=drafter, speculation_type="dflash", **options)
    assert output[0].tolist() == document.tokens.tolist()
    return len(passes) - 1
