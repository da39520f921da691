"""Packed sequences, compiled or not, against transformers' own forward pass of each document alone."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers

from dflash_extract.engines.transformers import delta_net, packing
from dflash_shared import DFlashError, open_store
from support.forward import EXACT, assert_store_equals_forward_pass, delta_rule_by_token, slow_forgetting_hybrid
from support.fp8_models import state_error
from support.helpers import SIZES, branching_rows, extract, load_target, make_target, token_rows, write_rows

ENGINE = {"engine": "transformers", "engine_version": transformers.__version__, "quantisation": "none"}


@pytest.fixture(scope="module")
def hybrid(shared):
    return slow_forgetting_hybrid(shared / "hybrid")


@pytest.fixture
def flags(hybrid, tmp_path):
    """Some documents are shorter than the convolution, and some longer than a chunk of the delta rule."""
    generator = torch.Generator().manual_seed(0)
    documents = [torch.randint(4, 260, (n,), generator=generator).tolist() for n in (2, 3, 150, 65, 64, 20, 90, 7)]
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in documents])
    return {"model": hybrid, "data": data, "store": tmp_path / "s", "batch_tokens": 256, "val_fraction": 0} | EXACT


@pytest.mark.parametrize(("choice", "rows"), [({}, "packed"), ({"no_pack": True}, "padded")])
def test_nothing_leaks_between_documents_through_gated_delta_net(choice, rows, flags):
    assert "slow Python loop, because flash-linear-attention needs" in extract.notes("run", **flags, **choice)
    assert_store_equals_forward_pass(open_store(flags["store"]), load_target(flags["model"]))
    kernels = extract.json("info", flags["store"])["kernels"]
    assert kernels == ENGINE | {"rows": rows, "layers": "eager", "gated_delta_rule": "torch"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mistral", {"sliding_window": 8}), ("qwen2", {"use_sliding_window": True, "sliding_window": 8})],
)
def test_sliding_windows_hold_in_a_packed_sequence(family, changes, flags, tmp_path):
    config = transformers.AutoConfig.for_model(family, **SIZES, **changes, max_window_layers=3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "m")
    assert extract.json("run", **flags | {"model": tmp_path / "m"})["kernels"]["rows"] == "packed"
    assert_store_equals_forward_pass(open_store(flags["store"]), load_target(tmp_path / "m"))


def test_a_packed_sequence_that_leaks_is_refused_before_anything_is_written(flags, monkeypatch):
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda documents, *rest: pack([torch.cat(documents)], *rest))
    assert "repeat with --no-pack" in extract.refusal("run", **flags)
    assert not (flags["store"] / "zarr.json").exists()


def install_as_fla(kernel, monkeypatch):
    monkeypatch.setattr(delta_net, "_FLA_DEVICES", ("cpu",))
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__="9.9"))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))


def forgets_after_a_chunk(*inputs, g, **named):
    return delta_rule_by_token(*inputs, g=g.masked_fill(torch.arange(g.shape[1])[:, None] == 128, -99), **named)


def ignores_initial_states(*inputs, initial_state, **named):
    return delta_rule_by_token(*inputs, initial_state=None, **named)


def spoils_one_token(*inputs, **named):
    output, finals = delta_rule_by_token(*inputs, **named)
    output[:, 199:200] = torch.nan
    return output, finals


@pytest.mark.parametrize("kernel", [forgets_after_a_chunk, ignores_initial_states, spoils_one_token])
def test_a_kernel_that_differs_from_the_recurrence_is_refused_before_anything_is_written(kernel, flags, monkeypatch):
    install_as_fla(kernel, monkeypatch)
    assert "off the plain recurrence" in extract.refusal("run", **flags)
    assert not (flags["store"] / "zarr.json").exists()


def test_the_check_passes_transformers_chunked_kernel_in_bfloat16_at_the_27bs_head_size():
    def chunked(*arguments):
        output, finals = delta_net._run_in_torch(*arguments)
        return output, torch.stack(finals)

    layer = SimpleNamespace(num_k_heads=1, num_v_heads=3, head_k_dim=128, head_v_dim=128)
    delta_net.require_plain_recurrence(chunked, layer, torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize(
    ("capability", "triton", "refused"),
    [((12, 0), "3.6.0", True), ((10, 0), "3.7.0", True), ((12, 0), "3.10.0+git1", False), ((9, 0), "3.6.0", False)],
)
def test_blackwell_needs_a_recent_triton(capability, triton, refused, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(delta_net, "import_module", lambda _: SimpleNamespace(__version__=triton))
    with pytest.raises(DFlashError, match=r"needs Triton 3\.7\.1") if refused else nullcontext():
        delta_net.require_triton_for(torch.device("cuda"))


@pytest.mark.slow
def test_flash_linear_attention_gets_packed_sequences_is_recorded_and_leaves_the_id_alone(flags, tmp_path, monkeypatch):
    plain = extract.json("run", **flags | {"store": tmp_path / "plain"})
    documents_in_a_call = []

    def kernel(*arguments, **named):
        documents_in_a_call.append(len(named["cu_seqlens"]) - 1)
        return delta_rule_by_token(*arguments, **named)

    install_as_fla(kernel, monkeypatch)
    assert "Python loop" not in extract.notes("run", **flags)
    facts = extract.json("info", flags["store"])
    assert facts["kernels"]["gated_delta_rule"] == "flash-linear-attention 9.9" and facts["id"] == plain["id"]
    assert max(documents_in_a_call[2:]) > 2  # after the two calls that check the kernel
    assert_store_equals_forward_pass(open_store(flags["store"]), load_target(flags["model"]))

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    (flags["store"] / "commits/train-000000.json").unlink()
    notes = extract.notes("run", **flags)
    assert "pip install 'dflash-offline[fla]'" in notes
    assert "records gated_delta_rule as flash-linear-attention 9.9; resuming with torch" in notes


@pytest.mark.slow
def test_compiled_layers_teacher_and_codec_serve_every_shape_and_match_the_target(flags, tmp_path):
    torch._dynamo.reset()
    rows = write_rows(tmp_path / "d.jsonl", token_rows(20) + branching_rows(14, longest_step=60))
    flags |= {"data": rows, "codec": "int8", "val_fraction": 0.3, "shard_tokens": 400, "batch_tokens": 128}
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert extract.json("run", compile=True, **flags)["kernels"]["layers"] == "compiled"
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 4  # two kinds of layer, teacher, codec
    store = open_store(flags["store"])
    model = load_target(flags["model"])
    exact = SimpleNamespace(
        embedding_and_lm_head=store.embedding_and_lm_head, layers=store.layers, documents=lambda: store.documents("val")
    )
    assert_store_equals_forward_pass(exact, model, other_masks=True)
    assert state_error(store, model) < 0.01  # the training split, in int8


@pytest.mark.slow
def test_a_compiler_that_fails_names_the_flag(flags, monkeypatch):
    def no_compiler(graph, inputs):
        raise OSError("no C compiler")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=no_compiler))
    assert "repeat the command with --no-compile" in extract.refusal("run", compile=True, **flags)


def test_a_family_that_cannot_be_packed_says_that_it_is_not_compiled(flags, tmp_path):
    flags["model"] = make_target(tmp_path / "m", "mamba", tokenizer=False)
    assert "padded batches and is not compiled" in extract.notes("run", compile=True, **flags)
    assert extract.json("info", flags["store"])["kernels"] == ENGINE | {"rows": "padded", "layers": "eager"}
