"""Whether a saved drafter belongs to a store's target."""

import torch

from dflash_shared.drafter_files import require_shape
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.model import Drafter
from dflash_train.formats.loading import SavedDrafter
from dflash_train.formats.published import for_smaller_embedding


def adapted_to_store(saved: SavedDrafter, store: Store, name: str) -> Drafter:
    """The drafter as it must be to take the store's embedding."""
    config, target = saved.drafter.config, store.manifest.target
    require_same_shape((config.width, saved.vocab_size, saved.num_target_layers), store, name)
    store.require_layers(config.layers, name)
    if config.mask_token_id >= target.vocab_size:
        raise DFlashError(
            f"{name} has the mask token {config.mask_token_id}, outside the vocabulary; correct its config"
        )
    if saved.vocabulary is not None:
        note(f"{name} drafts only {len(saved.vocabulary):,} tokens; eval keeps to those, and training uses all")
    factor = (saved.embedding_scale or target.embedding_scale) / target.embedding_scale
    return saved.drafter if factor == 1 else for_smaller_embedding(saved.drafter, factor)


def require_same_shape(shape: tuple[int, int | None, int | None], store: Store, name: str) -> None:
    target = store.manifest.target
    require_shape(name, shape, f"the store {store.path}", (target.width, target.vocab_size, target.num_layers))


def is_same_target(saved: SavedDrafter, store: Store) -> bool | None:
    """None if the drafter holds nothing to tell by."""
    if saved.target_fingerprint:
        return saved.target_fingerprint == store.manifest.target.fingerprint
    if not saved.copies:
        return None
    embedding, head = store.embedding_and_head(torch.device("cpu"), torch.bfloat16)
    own = {"embed_tokens.weight": embedding.weight}
    own["lm_head.weight"] = head.weight if saved.vocabulary is None else head.weight[saved.vocabulary]
    return all(
        each.shape == own[name].shape and torch.allclose(each.bfloat16(), own[name], rtol=0.02, atol=1e-4)
        for name, each in saved.copies.items()
    )
