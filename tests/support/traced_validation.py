"""The peak memory of the recipe's validation and of its training step on a GPU, traced on fake tensors."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from bench.synthetic import synthetic_store
from dflash_extract.calibrate.fitting import fit_codec
from dflash_shared import open_store
from dflash_shared.store.codecs import Exact
from dflash_shared.store.layout import ANSWER
from dflash_shared.target_head import GPU_CHUNK_LOGITS, Embedding, LMHead
from dflash_train.data.batches import Batches
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.replay import Replayed, replay
from dflash_train.run.resolve import drafter_config, resolve
from dflash_train.settings import TrainSettings
from dflash_train.training.estimate import Trace, bytes_between_steps, estimate

WIDTH = 5120
LAYERS = 5
VOCAB = 248320
RECIPE = {"intermediate_size": 17408, "sliding_layers": 4, "steps": 100, "compile": True, "precision": "bfloat16"}
GPU = torch.device("cuda")


class WorstCase(Trace):
    """Follows code whose shapes depend on values, as if every drafted token were right.

    Only the floats are fake. A comparison of them gives a real tensor that is all true, and an index is 0.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "prim":  # a question about the tensor, such as its device
            return operator(*args, **kwargs)
        with self:  # under inference mode, a product or an attention arrives whole, which would hide its buffers
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if operator is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1.0
        return super().__torch_dispatch__(_WithRealIntegers(operator), types, args, kwargs)


class _WithRealIntegers:
    def __init__(self, operator):
        self._operator = operator
        self.overloadpacket = operator.overloadpacket
        self.is_view = operator.is_view

    def __call__(self, *args, **kwargs):
        if self._operator is torch.ops.aten.index.Tensor:  # a fake tensor cannot count a mask, even a real one
            return self._operator(args[0], [part for index in args[1] for part in _as_positions(index)])
        return torch.utils._pytree.tree_map_only(FakeTensor, _real_unless_float, self._operator(*args, **kwargs))


def _as_positions(index):
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


def _real_unless_float(tensor):
    if tensor.is_floating_point():
        return tensor
    return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)


def recipe_store(folder, tokens):
    """A store of one document of that length, which claims the recipe's sizes. Its states are int4, and all alike."""
    shape = {"width": 8, "layers": LAYERS, "codec": "bf16", "length": tokens, "vocab": 4096, "top_k": 32}
    store = open_store(synthetic_store(folder, shards=1, documents_per_shard=1, **shape))
    document = store.documents("train")[0]
    statistics = torch.zeros(LAYERS, WIDTH), torch.ones(LAYERS, WIDTH)
    codec = fit_codec("int4/1", *statistics)
    encoded = [array.expand(tokens, -1) for array in codec.encode(torch.ones(1, LAYERS, WIDTH))]
    document = replace(document, encoded=encoded, codec=codec)

    store.manifest.target = store.manifest.target.model_copy(
        update={"vocab_size": VOCAB, "width": WIDTH, "tied_head": False, "spare_token_ids": [0]}
    )
    store.mean_and_std = lambda layers: statistics
    store.token_counts = lambda: torch.zeros(VOCAB, dtype=torch.long)
    store.read = lambda *_, **__: document
    return store


def peak_bytes(store, workers, answer_tokens, **changes):
    """Return one worker's peaks in a training step and in a validation, whose document ends in an answer so long."""
    settings = resolve(TrainSettings(store=store.path, out="unused", **RECIPE | changes), store)
    step = estimate(store, settings, GPU, workers)["peak_memory_bytes"]

    with torch.device("meta"):
        drafter = DRAFTERS[settings.drafter](drafter_config(settings, store.manifest.target))
    held_by_trainer = bytes_between_steps(drafter, Batches(store, settings).sequence(1, 0), settings, workers)
    return step, held_by_trainer + _replay_bytes(drafter, store, answer_tokens)


def _replay_bytes(drafter, store, answer_tokens):
    """The peak of one document's replay, with the whole float32 weights that validation gathers."""
    document = store.read()
    tokens = len(document.tokens)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(shape, dtype):
        with fake_mode:
            return torch.empty(shape, dtype=dtype)

    answers = np.array([(0, tokens - answer_tokens, tokens, 0)], ANSWER)

    def read_exact(*_):
        encoded = [fake((tokens, WIDTH), torch.bfloat16) for _ in range(LAYERS)]
        return replace(document, split="val", encoded=encoded, codec=Exact())

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(store, "read", read_exact))
        stack.enter_context(mock.patch.object(LMHead, "chunk_tokens", GPU_CHUNK_LOGITS // VOCAB))
        _take_sizes_of_gpu(stack)
        trace = stack.enter_context(WorstCase())
        weights = {name: fake(weight.shape, torch.float32) for name, weight in drafter.state_dict().items()}
        drafter.load_state_dict(weights, assign=True)
        embedding = Embedding(fake((VOCAB, WIDTH), torch.bfloat16))
        head = drafter.own_lm_head(LMHead(fake((VOCAB, WIDTH), torch.bfloat16)))
        replay(drafter, store, [Replayed("train", 0, 0, answers)], embedding, head)
    return trace.peak_bytes


def _take_sizes_of_gpu(stack):
    from dflash_train.drafter import attention
    from dflash_train.evaluation import matching

    stack.enter_context(mock.patch.object(matching, "_CPU_CHUNK_SLOTS", matching._GPU_CHUNK_SLOTS))
    stack.enter_context(mock.patch.object(attention, "_CPU_GROUP_SLOTS", attention._GPU_GROUP_SLOTS))
