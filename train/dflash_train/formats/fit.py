"""Checks that a saved drafter belongs to a store's target."""

import torch
import torch.nn.functional as F

from dflash_shared.drafter_files import require_shape, require_storable_layers, unless_padded
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.model import Drafter
from dflash_train.formats.loading import EMBEDDING, LM_HEAD, SavedDrafter
from dflash_train.formats.published import for_smaller_embedding


def adapted_to_store(saved: SavedDrafter, store: Store, name: str) -> Drafter:
    """Check that the drafter can read this store, and fit it to the target's padding and embedding scale."""
    drafter = saved.drafter
    config = drafter.config
    target = store.manifest.target
    require_target_shape(saved, store, name)
    require_storable_layers(name, config.layers, target.num_layers)
    store.require_layers(config.layers, name)
    if config.mask_token_id >= max(target.vocab_size, len(saved.tables.get(EMBEDDING, ()))):
        raise DFlashError(
            f"{name} has the mask token {config.mask_token_id}, and the store's embedding has only "
            f"{target.vocab_size} rows; check the target, or choose another drafter"
        )
    if saved.vocabulary is not None:
        if not ((saved.vocabulary >= 0) & (saved.vocabulary < target.vocab_size)).all():
            raise DFlashError(f"the d2t of {name} has tokens that the target lacks; use the drafter's own target")
        note(f"{name} drafts only {len(saved.vocabulary):,} tokens; eval keeps to those, and training uses all")
    if config.vocab_size != target.vocab_size:
        drafter = _with_vocab_size(drafter, target.vocab_size)
    if saved.embedding_scale is None or saved.embedding_scale == target.embedding_scale:
        return drafter
    return for_smaller_embedding(drafter, saved.embedding_scale / target.embedding_scale)


def require_target_shape(saved: SavedDrafter, store: Store, name: str) -> None:
    """Refuse a drafter for a target of another shape than the store's, padding of the vocabulary aside."""
    target = store.manifest.target
    vocab_size = unless_padded(saved.vocab_size, target.vocab_size, target.tokenizer_size)
    require_same_shape((saved.drafter.config.width, vocab_size, saved.num_target_layers), store, name)


def require_same_shape(shape: tuple[int, int | None, int | None], store: Store, name: str) -> None:
    """shape: the width, vocabulary size and depth of the target that `name` drafts for, as far as they are known."""
    require_shape(name, shape, f"the store {store.path}", store.manifest.target.shape)


def _with_vocab_size(drafter: Drafter, vocab_size: int) -> Drafter:
    """Cut the drafter's token tables, or pad them with zeros, to as many rows as the target's have."""
    config = drafter.config.model_copy(update={"vocab_size": vocab_size})
    with torch.device("meta"):
        expected = type(drafter)(config).state_dict()
    weights = drafter.state_dict()
    for name, weight in weights.items():
        if weight.shape != expected[name].shape:
            weights[name] = F.pad(weight, (0, 0, 0, vocab_size - len(weight)))
    return drafter.from_weights(config, weights)


def own_tables(saved: SavedDrafter, store: Store) -> dict[str, torch.Tensor]:
    """Return the drafter's embedding and LM head, if it has them and they are not just copies of the target's."""
    if not saved.tables or not store.manifest.target.fingerprint:
        return {}
    embedding, head = store.embedding_and_head(torch.device("cpu"), torch.bfloat16)
    if saved.vocabulary is not None:
        head = head.restricted_to(saved.vocabulary)
    stored = {EMBEDDING: embedding.weight, LM_HEAD: head.weight}

    def is_copy(name: str) -> bool:  # but for rounding and padding
        own, targets = saved.tables[name], stored[name]
        if name == EMBEDDING and saved.drafter.config.mask_token_id in range(len(targets), len(own)):
            return False
        return torch.allclose(own[: len(targets)].bfloat16(), targets[: len(own)], rtol=0.02, atol=1e-4)

    return {name: table for name, table in saved.tables.items() if not is_copy(name)}


def is_same_target(saved: SavedDrafter, store: Store, own: dict[str, torch.Tensor]) -> bool | None:
    """Say whether the drafter was trained for the weights of the store's target, or None if nothing tells.

    Our drafters record the target's fingerprint. Other trainers may save a copy of its embedding or its head. A head
    that differs proves nothing, since some train their own. `own` is from `own_tables`.
    """
    if saved.target_fingerprint:
        return store.manifest.target.has_weights(saved.target_fingerprint)
    if store.manifest.target.fingerprint and len(own) < len(saved.tables):
        return True
    return False if EMBEDDING in own else None
