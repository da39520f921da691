"""SpecForge's and speculators' own models and losses, each set up as one of our drafters is."""

from unittest import mock

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config

from dflash_train.formats.published import to_published
from dflash_train.runtime.precision import autocast, compute_dtype


def frozen_ends(store, device):
    embedding, head = store.embedding_and_head(device, compute_dtype(device))
    linear = torch.nn.Linear(*head.weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(head.weight, requires_grad=False)
    return torch.nn.Embedding.from_pretrained(embedding.weight), linear


class SpecForge:
    """One padded row for each document."""

    def __init__(self, store, settings, config, device):
        from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
        from specforge.modeling.draft.dflash import DFlashDraftModel

        attention = "flex_attention" if device.type == "cuda" else "sdpa"
        published = Qwen3Config(**to_published(config, store.manifest.target))
        published._attn_implementation = attention
        self.drafter, self.device = DFlashDraftModel(published).float().to(device), device
        embedding, head = frozen_ends(store, device)
        options = {"block_size": config.block_size, "attention_backend": attention, "loss_decay_gamma": settings.gamma}
        self.model = OnlineDFlashModel(self.drafter, head, embedding, config.mask_token_id, **options)
        self.parameters = list(self.drafter.parameters())

    def inputs(self, documents):
        fields = zip(
            *[(each.tokens, each.hidden.flatten(1), each.loss_mask.float()) for each in documents], strict=True
        )
        return [pad_sequence(list(field), batch_first=True).to(self.device) for field in fields]

    def loss_of(self, row):
        """A function that computes it, from inputs that are ready on the device."""
        inputs, blocks = self.inputs(row.documents), row.blocks
        anchors = torch.stack([blocks.anchors[own] - tokens.start for tokens, own in blocks.documents]).to(self.device)

        def loss():
            self.model._sample_anchor_positions = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
            with autocast(self.device, compute_dtype(self.device)):
                return self.model(*inputs)[0]

        return loss


class Speculators:
    """One packed row. It takes its labels from the target's head, which costs it a pass through that."""

    def __init__(self, store, settings, config, device):
        from speculators.losses import resolve_loss_config
        from speculators.models.dflash import DFlashSpeculatorConfig, core

        on_gpu, target = device.type == "cuda", store.manifest.target
        layer = Qwen3Config(**to_published(config, target))
        layer._attn_implementation = "simple_flex_attention" if on_gpu else "sdpa"
        shape = {"block_size": config.block_size, "mask_token_id": config.mask_token_id}
        own = DFlashSpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=target.vocab_size,
            aux_hidden_state_layer_ids=config.layers,
            **shape,
        )
        self.drafter, self.device, self._core = core.DFlashDraftModel(own).float(), device, core
        self.drafter.embed_tokens, self.drafter.lm_head = frozen_ends(store, device)
        self.drafter.verifier_lm_head = self.drafter.lm_head
        self.drafter.to(device)
        loss = resolve_loss_config("ce", "fused" if on_gpu else "eager")
        self._options = {"loss_config": loss, "gamma": settings.gamma, "max_anchors": settings.max_anchors}
        self.parameters = [each for each in self.drafter.parameters() if each.requires_grad]

    def loss_of(self, row):
        documents, anchors = row.documents, row.blocks.anchors.to(self.device)
        hidden = torch.cat([each.hidden for each in documents])
        tokens, mask = (torch.cat([getattr(each, name) for each in documents]) for name in ("tokens", "loss_mask"))
        numbers = torch.cat([torch.full_like(each.tokens, n) for n, each in enumerate(documents)])
        inputs = (hidden.flatten(1), tokens, mask.float(), hidden[:, -1], numbers, row.blocks.positions)
        inputs = [each[None].to(self.device) for each in inputs]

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
