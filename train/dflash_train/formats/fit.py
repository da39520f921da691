"""Checks that a saved drafter belongs to a store's target."""

import torch

from dflash_shared.drafter_files import require_shape, require_storable_layers
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.model import Drafter
from dflash_train.formats.loading import SavedDrafter
from dflash_train.formats.published import for_smaller_embedding


def adapted_to_store(saved: SavedDrafter, store: Store, name: str) -> Drafter:
    """Check that the drafter can read this store, and rescale it if it expects another scale of the embedding."""
    config = saved.drafter.config
    target = store.manifest.target
    require_same_shape((config.width, saved.vocab_size, saved.num_target_layers), store, name)
    require_storable_layers(name, config.layers, target.num_layers)
    store.require_layers(config.layers, name)
    if config.mask_token_id >= target.vocab_size:
        raise DFlashError(
            f"{name} has the mask token {config.mask_token_id}, outside the vocabulary; correct its config"
        )
    if saved.vocabulary is not None:
        note(f"{name} drafts only {len(saved.vocabulary):,} tokens; eval keeps to those, and training uses all")
    if saved.embedding_scale is None or saved.embedding_scale == target.embedding_scale:
        return saved.drafter
    return for_smaller_embedding(saved.drafter, saved.embedding_scale / target.embedding_scale)


def require_same_shape(shape: tuple[int, int | None, int | None], store: Store, name: str) -> None:
    """shape: the width, vocabulary size and depth of the target that `name` drafts for, as far as they are known."""
    require_shape(name, shape, f"the store {store.path}", store.manifest.target.shape)


def is_same_target(saved: SavedDrafter, store: Store) -> bool | None:
    """Say whether the drafter was trained for the weights of the store's target, or None if nothing tells.

    Our drafters record the target's fingerprint. Some other trainers save copies of its embedding and head.
    """
    if saved.target_fingerprint:
        return store.manifest.target.has_weights(saved.target_fingerprint)
    if not saved.copies or not store.manifest.target.fingerprint:
        return None
    embedding, head = store.embedding_and_head(torch.device("cpu"), torch.bfloat16)
    if saved.vocabulary is not None:
        head = head.restricted_to(saved.vocabulary)
    stored = {"embed_tokens.weight": embedding.weight, "lm_head.weight": head.weight}
    return all(_equal_but_for_rounding(copy, stored[name]) for name, copy in saved.copies.items())


def _equal_but_for_rounding(copy: torch.Tensor, stored: torch.Tensor) -> bool:
    return copy.shape == stored.shape and torch.allclose(copy.bfloat16(), stored, rtol=0.02, atol=1e-4)
