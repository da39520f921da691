"""Reads the two things that data says about an answer: whether to learn it, and whether it was cut off.

A value that is not understood stays unread, and so it is named.
"""

from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import folded

# The keys under which trainers say whether to learn a message, and the one that says the opposite.
_LEARN_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "loss_scale", "step_loss_mask", "train", "training",
               "trainable", "learn")  # fmt: skip
_MASKED_KEY = "masked"
_TRUTH_BY_WORD = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False,
                  "0.0": False}  # fmt: skip

_CUT_REASONS = ("length", "max_tokens", "max_output_tokens", "model_length", "content_filter", "abort", "incomplete")
_ENDED_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call",
                  "completed")  # fmt: skip


def read_truth(field: Field | None) -> bool | None:
    """Read true or false, as JSON or a table spells it. Anything else is None."""
    if field is None:
        return None
    truth = _TRUTH_BY_WORD.get(str(field.value).strip().lower())
    if truth is not None:
        field.read()
    return truth


def is_learned(message: Field, own_key: str | None) -> bool:
    """Say whether no key of a message, the user's `own_key` among them, turns its learning off."""
    switches = [member for name, member in message.members().items() if folded(name) in _LEARN_KEYS]
    truths = [read_truth(switch) for switch in switches]
    if own_key:
        truths.append(read_truth(message.at(own_key)))
    is_masked = read_truth(message.find(_MASKED_KEY))
    return False not in truths and not is_masked


def is_cut(finish_reason: Field | None, *, is_mapped: bool) -> bool:
    """Say whether a finish reason means that the answer did not end by itself.

    One that the user has mapped may also be true or false, as a column named `truncated` is.
    """
    if finish_reason is not None and isinstance(finish_reason.value, dict):
        finish_reason = finish_reason.find("type")  # as SGLang writes it
    if finish_reason is None:
        return False
    reason = folded(finish_reason.value)
    if is_mapped and reason in ("true", "false"):
        return bool(read_truth(finish_reason))
    if reason in _CUT_REASONS or reason in _ENDED_REASONS:
        finish_reason.read()
    return reason in _CUT_REASONS
