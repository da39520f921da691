"""SpecForge's and speculators' own models and losses, each set up as one of our drafters is."""

from unittest import mock

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config

from dflash_train.formats.published import to_published
from dflash_train.runtime.precision import autocast, compute_dtype


def frozen_embedding_and_head(store, device):
    """Return the target's embedding and head as the torch modules that the peers expect."""
    embedding, head = store.embedding_and_head(device, compute_dtype(device))
    vocab, width = head.weight.shape
    linear = torch.nn.Linear(width, vocab, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(head.weight, requires_grad=False)
    return torch.nn.Embedding.from_pretrained(embedding.weight), linear


class SpecForge:
    """SpecForge's DFlash, which takes one padded row for each document."""

    def __init__(self, store, settings, config, device):
        from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
        from specforge.modeling.draft.dflash import DFlashDraftModel

        attention = "flex_attention" if device.type == "cuda" else "sdpa"
        published = Qwen3Config(**to_published(config, store.manifest.target))
        published._attn_implementation = attention
        self.device = device
        self.drafter = DFlashDraftModel(published).float().to(device)
        embedding, head = frozen_embedding_and_head(store, device)
        options = {"block_size": config.block_size, "attention_backend": attention, "loss_decay_gamma": settings.gamma}
        self.model = OnlineDFlashModel(self.drafter, head, embedding, config.mask_token_id, **options)
        self.parameters = list(self.drafter.parameters())

    def inputs(self, documents):
        tokens = [document.tokens for document in documents]
        states = [document.hidden.flatten(1) for document in documents]
        masks = [document.loss_mask.float() for document in documents]
        return [pad_sequence(field, batch_first=True).to(self.device) for field in (tokens, states, masks)]

    def loss_of(self, row):
        """Return a function that computes the row's loss at our anchors. Its inputs are already on the device."""
        inputs = self.inputs(row.documents)
        blocks = row.blocks
        # Our anchors count from the start of the packed row, and SpecForge's from the start of each document.
        anchors = torch.stack([blocks.anchors[own] - tokens.start for tokens, own in blocks.documents]).to(self.device)

        def loss():
            self.model._sample_anchor_positions = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
            with autocast(self.device, compute_dtype(self.device)):
                return self.model(*inputs)[0]

        return loss


class Speculators:
    """speculators' DFlash, which takes one packed row. Its labels cost it a pass through the target's head."""

    def __init__(self, store, settings, config, device):
        from speculators.losses import resolve_loss_config
        from speculators.models.dflash import DFlashSpeculatorConfig, core

        on_gpu = device.type == "cuda"
        target = store.manifest.target
        layer = Qwen3Config(**to_published(config, target))
        layer._attn_implementation = "simple_flex_attention" if on_gpu else "sdpa"
        peer_config = DFlashSpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=target.vocab_size,
            aux_hidden_state_layer_ids=config.layers,
            block_size=config.block_size,
            mask_token_id=config.mask_token_id,
        )
        self.device = device
        self._core = core
        self.drafter = core.DFlashDraftModel(peer_config).float()
        self.drafter.embed_tokens, self.drafter.lm_head = frozen_embedding_and_head(store, device)
        self.drafter.verifier_lm_head = self.drafter.lm_head
        self.drafter.to(device)
        loss = resolve_loss_config("ce", "fused" if on_gpu else "eager")
        self._options = {"loss_config": loss, "gamma": settings.gamma, "max_anchors": settings.max_anchors}
        self.parameters = [weight for weight in self.drafter.parameters() if weight.requires_grad]

    def loss_of(self, row):
        """Return a function that computes the row's loss at our anchors. Its inputs are already on the device."""
        documents = row.documents
        anchors = row.blocks.anchors.to(self.device)
        hidden = torch.cat([document.hidden for document in documents])
        tokens = torch.cat([document.tokens for document in documents])
        mask = torch.cat([document.loss_mask for document in documents])
        document_ids = torch.cat([torch.full_like(document.tokens, n) for n, document in enumerate(documents)])
        final_state = hidden[:, -1]  # the deepest anchor layer stands in for it, which costs the same time
        inputs = (hidden.flatten(1), tokens, mask.float(), final_state, document_ids, row.blocks.positions)
        inputs = [tensor[None].to(self.device) for tensor in inputs]

        def loss():
            chosen = anchors, torch.ones_like(anchors, dtype=torch.bool)
            with (
                mock.patch.object(self._core, "select_anchors", lambda *_: chosen),
                autocast(self.device, compute_dtype(self.device)),
            ):
                return self.drafter(*inputs, **self._options)[1]

        return loss


def optimise(parameters, optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
