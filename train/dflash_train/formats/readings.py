"""Where trainers and engines compute different things from the same files of another trainer's drafter.

`eval` scores one reading, says which, and gives the acceptance length of each other one. Our own exports state all of
this in their config, so they have only one reading.
"""

from typing import NamedTuple

from dflash_shared.drafter_files import VLLM_CAUSAL_KEY
from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.model import Drafter
from dflash_train.formats.loading import SavedDrafter
from dflash_train.formats.published import for_smaller_embedding


class Reading(NamedTuple):
    """Both descriptions end the sentence "The drafter is read ..."."""

    ours: str
    other: str
    drafter: Drafter  # under the other reading


def other_readings(saved: SavedDrafter, drafter: Drafter, target: TargetInfo) -> list[Reading]:
    """`drafter` is from `adapted_to_store`, and so takes the embedding with the target's scale."""
    keys = saved.foreign_keys
    readings = []
    if VLLM_CAUSAL_KEY in keys:
        served = drafter.config.model_copy(update={"is_causal": keys[VLLM_CAUSAL_KEY]})
        changed = set(served.attention_patterns) - set(drafter.config.attention_patterns)
        if changed:
            pattern = min(changed, key=lambda each: each.window or 0)
            layers = "sliding" if pattern.window else "full-attention"
            trained, in_vllm = ("bidirectional", "causal") if pattern.causal else ("causal", "bidirectional")
            readings.append(
                Reading(
                    f"with {trained} {layers} layers, as it was trained",
                    f"with {in_vllm} ones, as vLLM 0.36 serves it",
                    drafter.from_weights(served, drafter.state_dict()),
                )
            )

    scale = saved.embedding_scale or target.embedding_scale
    unscaled = "with an unscaled embedding, as vLLM 0.36 serves it"
    if keys and scale != 1 and drafter.config.drafter != "dflash2":  # for which vLLM reads `input_embedding_scale`
        ours = f"with the embedding scaled by {scale:.4g}, as its config says"
        readings.append(Reading(ours, unscaled, for_smaller_embedding(drafter, 1 / scale)))
    elif keys and scale != target.embedding_scale and "input_embedding_scale" not in keys:
        other = "with the target's scale, which llama.cpp applies for Gemma and z-lab's Gemma drafters expect"
        readings.append(Reading(unscaled, other, for_smaller_embedding(drafter, target.embedding_scale)))
    return readings
