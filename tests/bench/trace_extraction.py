"""The time of one shard of the recipe's job on an H100, calculated with no GPU. docs/results.md reports it.

    python tests/bench/trace_extraction.py [--no-compile] [--without-fla] [--codec NAME] [--shards N]

The extraction code runs on fake tensors of Qwen3.6-27B's shapes, and roofline.py prices each kernel. Eight layers
stand for the 64. Attention and flash-linear-attention are priced by formula. The host is taken to keep up.
Documents average 1,800 tokens, of which 60% are supervised.
"""

import argparse
import json
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench.recipe_target import BFLOAT16_RATE, SHARD_TOKENS, layer_flops, recipe_config, recipe_lengths, supervised
from bench.roofline import Kernel, Meter, calling_files, compiling_to_kernels, size
from dflash_extract.calibrate.fitting import fit_codec
from dflash_extract.checkpoint import loading
from dflash_extract.engines.batching import make_batches
from dflash_extract.engines.prefix_cache import Chunk
from dflash_extract.engines.transformers import runner
from dflash_extract.settings import ExtractSettings
from dflash_extract.write import shards
from dflash_shared.store import codecs, quantiser
from dflash_shared.target_head import LMHead

CONFIG = recipe_config()
TRACED_DEPTH = 8
ANCHORS = [0, 1, 2, 3, 4]
BATCH_TOKENS = 16_384
# These five describe the Gated DeltaNet layers.
KEY_HEADS = CONFIG.linear_num_key_heads
VALUE_HEADS = CONFIG.linear_num_value_heads
DELTA_SIZE = CONFIG.linear_value_head_dim
CHUNK = 64
PYTHON_LOOP = qwen.torch_chunk_gated_delta_rule


def attention_kernel(lengths):
    """Two causal matmuls for each sequence."""
    flops = sum(2 * CONFIG.num_attention_heads * CONFIG.head_dim * length**2 for length in lengths)
    return Kernel("attention", flops, 0)


def fla_kernel(tokens):
    """What `chunk_gated_delta_rule` of flash-linear-attention 0.6 moves besides one pass over its arguments."""
    # All of these are bytes for one token.
    keys = 2 * KEY_HEADS * DELTA_SIZE
    values = 2 * VALUE_HEADS * DELTA_SIZE
    reread = 3 * keys  # three more kernels read k
    triangle = 3 * 2 * VALUE_HEADS * CHUNK  # written, then read twice
    corrections = 3 * 2 * values  # w, u and the new values are each written and read
    states = 2 * values * DELTA_SIZE // CHUNK  # one for each chunk, written and read
    return Kernel("gated delta rule", 0, tokens * (reread + triangle + corrections + states))


class Answers(TorchDispatchMode):
    """Fake tensors have no values. This stands in where the code asks for one."""

    answer = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default):
            return self.answer if isinstance(args[0], FakeTensor) else operator(*args)
        if operator is torch.ops.aten.index.Tensor and getattr(args[1][0], "dtype", None) == torch.bool:
            args = args[0], [torch.from_numpy(np.flatnonzero(args[1][0].tolist()))]
        if operator.namespace != "aten" or not operator.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        ):
            return operator(*args, **(kwargs or {}))
        with self:  # in inference mode, `linear` and its like arrive undecomposed, and the meter knows only their parts
            return operator.decompose(*args, **(kwargs or {}))


class Trace:
    """Adds up the time of each kernel, under the part of the work that it belongs to."""

    def __init__(self, with_fla):
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.seconds = Counter()
        self.shapes = []  # of each batch's tokens
        self.rows = []  # the lengths that the present batch's layers mix apart
        self._with_fla = with_fla
        self._in_layer = False

    def record(self, kernel):
        if self._in_layer:
            part = "layers: products" if kernel.name in ("mm", "addmm") else "layers: norms, gates, convolution"
            if kernel.name == "attention":
                part = "layers: attention"
            if kernel.name == "gated delta rule" or self._in_layer == "loop":
                part = "layers: gated delta rule"
            self.seconds[part] += kernel.seconds * CONFIG.num_hidden_layers / TRACED_DEPTH
            return
        files = set(calling_files())
        if "teacher" in files:
            part = "teacher"
        elif "codecs" in files:
            part = "encoding"
        else:
            part = "other"
        self.seconds[part] += kernel.seconds

    def enter_layer(self, layer, inputs):
        self._in_layer = True
        batch, tokens, _ = inputs[0].shape
        rows = self.rows if batch == 1 else [tokens] * batch
        if hasattr(layer, "self_attn"):
            self.record(attention_kernel(rows))
        elif self._with_fla:
            self.record(fla_kernel(batch * tokens))
        else:
            self._in_layer = "loop"
            with self.fake:
                for length, count in Counter(rows).items():
                    values = torch.empty(count, length, VALUE_HEADS, DELTA_SIZE, dtype=torch.bfloat16)
                    gates = torch.empty(count, length, VALUE_HEADS)
                    PYTHON_LOOP(values, values, values, g=gates, beta=gates, use_qk_l2norm_in_kernel=True)
            self._in_layer = True

    def leave_layer(self, *_):
        self._in_layer = False

    def one_pass(self, *inputs, like):
        """A fused kernel that reads its inputs once and writes its output."""
        self.record(Kernel("fused", 0, size(inputs) + size(like)))
        return torch.empty_like(like)

    def stand_ins(self, each_shape_apart):
        """Yield patches for the GPU's kernels and sizes, and for the measurements that need values."""

        def attention(query, key, value, **_):
            return self.one_pass(query, key, value, like=query)

        def delta_rule(query, key, value, **_):
            return self.one_pass(query, key, value, like=value), None

        yield mock.patch("torch.nn.functional.scaled_dot_product_attention", attention)
        yield mock.patch.object(qwen, "torch_chunk_gated_delta_rule", delta_rule)
        yield mock.patch.object(LMHead, "chunk_tokens", (1 << 28) // CONFIG.vocab_size)
        yield mock.patch.object(quantiser, "_CACHED_VALUES", quantiser._GPU_VALUES)
        yield mock.patch.object(runner, "measure_embedding", lambda model, _: model.get_input_embeddings())
        yield mock.patch.object(
            runner, "measure_lm_head", lambda model, *_: LMHead(model.get_output_embeddings().weight)
        )
        if each_shape_apart:  # so that its kernels have sizes
            yield mock.patch("torch._dynamo.maybe_mark_dynamic", lambda *_: None)
            yield torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=256)


def fake_target(trace, compiled):
    config = recipe_config(num_hidden_layers=TRACED_DEPTH)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, each in tensors.items():
                with trace.fake:
                    tensors[name] = each if each is None else torch.empty(each.shape, dtype=each.dtype)
    pretrained = SimpleNamespace(num_layers=TRACED_DEPTH, rope_switch=None, quant_method=None, has_vision_tower=False)
    pretrained.name = pretrained.family = config.model_type
    settings = ExtractSettings.model_construct(compile=compiled)
    with mock.patch.object(loading, "load_model", return_value=model.eval()):
        target = runner.TransformersRunner(pretrained, ANCHORS, ["cpu"], settings)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: trace.shapes.append(inputs[0].shape))
    for layer in model.model.layers:
        layer.register_forward_pre_hook(trace.enter_layer)
        layer.register_forward_hook(trace.leave_layer)
    return target


def fake_part(codec_name):
    """As much of a store as making a batch's arrays needs."""
    mean = torch.zeros(len(ANCHORS), CONFIG.hidden_size)
    codec = fit_codec(codecs.ID_BY_NAME[codec_name], mean, mean + 1)
    manifest = SimpleNamespace(layers=ANCHORS, top_k=32, final_hidden=False, state_arrays=lambda _, layers: layers)
    return SimpleNamespace(manifest=manifest, codec=lambda *_: codec)


def planned_shard(lengths):
    """Documents that share nothing."""
    starts = np.cumsum([0, *lengths]).tolist()
    trees = [[Chunk(start, length)] for start, length in zip(starts, lengths, strict=False)]
    is_taught = torch.cat([supervised(length) for length in lengths]).roll(-1)
    return SimpleNamespace(tokens=torch.zeros(starts[-1], dtype=torch.int32), has_teacher=is_taught, trees=trees)


def trace_shards(
    shard_count, codec="int4", with_fla=True, compiled=True, each_shape_apart=True, compiling=compiling_to_kernels
):
    trace = Trace(with_fla)
    answers = Answers()
    part = fake_part(codec)
    lengths = recipe_lengths(shard_count)
    with ExitStack() as stack:
        for each in (
            *trace.stand_ins(each_shape_apart),
            compiling(trace.record, trace.fake),
            Meter(trace.record),
            answers,
        ):
            stack.enter_context(each)
        target = fake_target(trace, compiled)
        maker = shards.ShardMaker(target, part, BATCH_TOKENS, lambda _: None)
        multiple = BATCH_TOKENS // shards._PADDED_LENGTHS
        answers.answer = True  # from here on the one question is whether the states are finite
        trace.seconds.clear()
        for shard in lengths:
            planned = planned_shard(shard)
            for batch in make_batches(planned.trees, target, BATCH_TOKENS):
                trace.rows = [len(offsets) for offsets in batch.offsets]
                # The collector makes them contiguous. Its copy to the host runs beside the next batch, and is free.
                for _, values in maker._batch_arrays(planned, batch, "train", multiple).values():
                    values.contiguous()
    tokens = sum(map(sum, lengths))
    ideal = layer_flops(CONFIG) * SHARD_TOKENS / BFLOAT16_RATE
    parts = {name: seconds * SHARD_TOKENS / tokens for name, seconds in trace.seconds.most_common()}
    return {
        "seconds": round(sum(parts.values()), 3),  # for 65,536 real tokens
        "ideal_seconds": round(ideal, 3),
        "times_the_ideal": round(sum(parts.values()) / ideal, 3),
        "parts": {name: round(seconds, 3) for name, seconds in parts.items()},
        "batches": len(trace.shapes),
        "shapes": len(set(trace.shapes)),
        "tokens_a_batch": tokens // len(trace.shapes),
        "padding": round(1 - tokens / sum(shape.numel() for shape in trace.shapes), 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--without-fla", action="store_true", help="price transformers' Python loop in its place")
    parser.add_argument("--codec", default="int4", choices=["bf16", "int8", "int4"])
    parser.add_argument("--shards", type=int, default=4)
    options = parser.parse_args()
    print(json.dumps(trace_shards(options.shards, options.codec, not options.without_fla, not options.no_compile)))


if __name__ == "__main__":
    main()
