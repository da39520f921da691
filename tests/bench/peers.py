"""SpecForge's and speculators' own models, losses and optimisers, each with the shape of one of our drafters.

They are handed our packed rows, decoded and on the device, and draw their own anchors.
"""

from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config

from dflash_train.run.resolve import drafter_config
from dflash_train.runtime.devices import autocast, compute_dtype
from dflash_train.weights.published import to_published


def frozen_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


class SpecForge:
    """SpecForge's DFlash: cross-entropy, decay weights, and its AdamW on float32 copies of the weights.

    recompute: its default, which saves memory by computing the logits again in the backward pass.
    """

    vocabulary = None

    def __init__(self, store, settings, device, *, compiled, recompute=True):
        from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
        from specforge.modeling.draft.dflash import DFlashDraftModel
        from specforge.optimizer import BF16Optimizer

        config = drafter_config(settings, store.manifest.target)
        attention = "flex_attention" if device.type == "cuda" else "sdpa"
        published = Qwen3Config(**to_published(config, store.manifest.target))
        published._attn_implementation = attention
        self._device = device
        self._dtype = compute_dtype(device, settings.precision)
        self._max_anchors = settings.max_anchors
        with device:
            self.drafter = DFlashDraftModel(published).to(self._dtype)
        embedding, head = store.embedding_and_lm_head(device, self._dtype)
        options = {"block_size": config.block_size, "attention_backend": attention, "loss_decay_gamma": settings.gamma}
        options |= {} if recompute else {"objective_chunk_blocks": 0}
        modules = frozen_linear(head.weight), torch.nn.Embedding.from_pretrained(embedding.weight)
        self._model = OnlineDFlashModel(self.drafter, *modules, config.mask_token_id, **options)
        self._optimizer = BF16Optimizer(self.drafter, settings.lr, max_grad_norm=1.0)
        if compiled:
            for layer in self.drafter.layers:
                layer.compile()
            self._model._dflash_objective_chunk_terms = torch.compile(self._model._dflash_objective_chunk_terms)

    def inputs(self, row):
        """It takes one padded sequence for each document."""
        tokens = [document.tokens for document in row.documents]
        states = [document.hidden.flatten(1).to(self._dtype) for document in row.documents]
        masks = [document.loss_mask.float() for document in row.documents]
        return [pad_sequence(field, batch_first=True).to(self._device) for field in (tokens, states, masks)]

    def step(self, inputs_by_row, lr):
        for inputs in inputs_by_row:
            self._model.num_anchors = round(self._max_anchors / len(inputs[0]))
            (self._model(*inputs)[0] / len(inputs_by_row)).backward()
        self._optimizer.optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()


class Speculators:
    """speculators' DFlash. The defaults are its own: cross-entropy, D-PACE's weights, torch's Muon, every token.

    draft_vocab: keep only so many of the store's commonest tokens.
    """

    def __init__(self, store, settings, device, *, compiled, loss="ce", dpace=True, optimizer="muon", draft_vocab=0):
        from speculators.losses import resolve_loss_config
        from speculators.models.dflash import DFlashSpeculatorConfig, core
        from speculators.train.config.schema import OptimizerArgs
        from speculators.train.optimizers import build_optimizers

        on_gpu = device.type == "cuda"
        target = store.manifest.target
        config = drafter_config(settings, target)
        layer = Qwen3Config(**to_published(config, target))
        layer._attn_implementation = "simple_flex_attention" if on_gpu else "sdpa"
        shape = {"block_size": config.block_size, "mask_token_id": config.mask_token_id}
        shape |= {"draft_vocab_size": draft_vocab or target.vocab_size, "aux_hidden_state_layer_ids": config.layers}
        self._device = device
        self._dtype = compute_dtype(device, settings.precision)
        self._token_budget = settings.token_budget
        self.drafter = core.DFlashDraftModel(DFlashSpeculatorConfig(transformer_layer_config=layer, **shape)).float()

        embedding, head = store.embedding_and_lm_head(device, self._dtype)
        self.vocabulary = store.token_counts().topk(draft_vocab).indices.sort().values if draft_vocab else None
        self.drafter.embed_tokens = torch.nn.Embedding.from_pretrained(embedding.weight)
        self.drafter.lm_head = frozen_linear(head.weight[self.vocabulary] if draft_vocab else head.weight)
        self.drafter.verifier_lm_head = self.drafter.lm_head
        self.drafter.verifier_norm = torch.nn.Identity()  # our final state is normed already
        self.drafter.to(device)
        self._options = {
            "loss_config": resolve_loss_config(loss, "fused" if on_gpu else "eager"),
            "per_position_loss_weight": "dpace" if dpace else "fixed-exp-decay",
            "gamma": settings.gamma,
            "max_anchors": settings.max_anchors,
        }
        defaults = OptimizerArgs().model_dump() | {"optimizer": optimizer, "muon_lr": settings.lr}
        self._optimizers = build_optimizers(self.drafter, SimpleNamespace(**defaults))
        if compiled and not on_gpu:  # where it compiles itself
            self.drafter.compile()

    def inputs(self, row):
        """It takes one packed row, padded to a fixed length."""
        documents = row.documents
        hidden = torch.cat([document.hidden for document in documents]).to(self._dtype)
        final = hidden[:, -1]  # without a final state, the deepest anchor layer's takes the same time
        if documents[0].final_hidden is not None:
            final = torch.cat([document.final_hidden for document in documents]).to(self._dtype)
        tokens = torch.cat([document.tokens for document in documents])
        mask = torch.cat([document.loss_mask for document in documents]).float()
        numbers = torch.cat([torch.full_like(document.tokens, n) for n, document in enumerate(documents)])

        def padded(field, value=0):
            padding = field.new_full((self._token_budget - len(field), *field.shape[1:]), value)
            return torch.cat([field, padding])[None].to(self._device)

        return [
            *map(padded, (hidden.flatten(1), tokens, mask, final)),
            padded(numbers, -1),
            padded(row.blocks.positions),
        ]

    def step(self, inputs_by_row, lr):
        for inputs in inputs_by_row:
            with autocast(self._device, self._dtype):
                loss = self.drafter(*inputs, **self._options)[1]
            (loss / len(inputs_by_row)).backward()
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
