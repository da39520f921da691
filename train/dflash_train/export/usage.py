"""The code on a model card that serves an export in each engine."""

import json
from shlex import join, quote

from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.export.engines import drafting_flags, family_of
from dflash_train.export.markdown import code_block

DRAFTER = "DRAFTER"
MERGED = "merged"  # the folder that an adapter is merged into


def usage(engine: str, drafter: DrafterConfig, target: TargetInfo) -> str:
    """Return a Markdown code block. If the target is an adapter, it loads what `merging` writes."""
    if target.base_model:
        target = target.model_copy(update={"model": MERGED, "revision": None})
    if engine in ("dflash", "transformers"):
        return code_block("python", "\n".join(_python(engine, drafter, target)))
    if engine == "llama.cpp":
        return code_block("sh", "\n".join(_llama_cpp(drafter, target)))
    if engine == "tensorrt-llm":
        return code_block("sh", "\n".join(_tensorrt_llm(drafter, target)))
    program = "vllm serve" if engine == "vllm" else "python -m sglang.launch_server --model-path"
    trust = " --trust-remote-code" * target.remote_code
    flags = join(drafting_flags(engine, drafter.drafter, drafter.drafted, DRAFTER))
    return code_block("sh", f"{program} {_shell_arguments(target)}{trust} \\\n  {flags}")


def merging(target: TargetInfo) -> str:
    """Return a Markdown code block that merges an adapter into its base, as extraction did."""
    trust = ", trust_remote_code=True" * target.remote_code
    # transformers would apply an adapter that lies beside the weights, and peft would then add it again.
    alone = ', adapter_kwargs={"subfolder": "none"}' * (target.base_model == target.model)
    lines = [
        "import pathlib, shutil",
        "import huggingface_hub, peft, torch",
        "from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM",
        "",
        f"base = {_python_folder(str(target.base_model), target.base_revision)}",
        f"adapter = {_python_folder(target.model, target.revision)}",
        'names = " ".join(peft.load_peft_weights(adapter, device="cpu"))',
        'is_multimodal = ".language_model." in names or ".text_model." in names',
        "auto_class = AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM",
        f"model = auto_class.from_pretrained(base{trust}{alone}, use_kernels=False)",
        f"if len(model.get_input_embeddings().weight) < {target.vocab_size}:  # the adapter adds tokens",
        f"    model.resize_token_embeddings({target.vocab_size})",
    ]
    if not target.tied_head:  # merging into one of two tied tables would change both
        lines += [
            "model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())",
            "model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False",
        ]
    lines += [
        'model = peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")',
        f"model.merge_and_unload().save_pretrained({MERGED!r})",
        "for file in [*pathlib.Path(base).glob('*.*'), *pathlib.Path(adapter).glob('*.*')]:",
        "    if any(word in file.name for word in ('token', 'vocab', 'merges', 'template', 'processor')):",
        f"        shutil.copyfile(file, f'{MERGED}/{{file.name}}')",
    ]
    return code_block("python", "\n".join(lines))


def _llama_cpp(drafter: DrafterConfig, target: TargetInfo) -> list[str]:
    lines, folder = _in_a_folder(target)
    lines.append(f"python convert_hf_to_gguf.py {folder} --outfile target.gguf")
    if family_of(target).is_listed("llama.cpp", "plain_vocabulary"):
        as_qwen3 = quote('s/"architectures"/"architectures": ["Qwen3ForCausalLM"], "original"/g')
        lines += [
            "# The drafter's converter can read this target's tokenizer only as that of a Qwen3.",
            f"mkdir -p vocabulary && cp -f {folder}/tokenizer* vocabulary",
            f"sed {as_qwen3} {folder}/config.json > vocabulary/config.json",
        ]
        folder = "vocabulary"
    flags = join(drafting_flags("llama.cpp", drafter.drafter, drafter.drafted, "drafter.gguf"))
    return [
        *lines,
        f"python convert_hf_to_gguf.py {DRAFTER} --target-model-dir {folder} --outfile drafter.gguf",
        f"llama-server -m target.gguf {flags}",
    ]


def _tensorrt_llm(drafter: DrafterConfig, target: TargetInfo) -> list[str]:
    lines, folder = _in_a_folder(target)
    config = {"decoding_type": "DFlash", "speculative_model": DRAFTER, "max_draft_len": drafter.drafted}
    return [
        *lines,
        f"echo {quote(json.dumps({'speculative_config': config}))} > drafter.yaml",
        f"trtllm-serve {folder}{' --trust_remote_code' * target.remote_code} --config drafter.yaml",
    ]


def _python(engine: str, drafter: DrafterConfig, target: TargetInfo) -> list[str]:
    is_multimodal = family_of(target).is_listed(engine, "multimodal_class")
    auto_class = "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
    arguments = _python_arguments(target.model, target.revision) + ", trust_remote_code=True" * target.remote_code
    if engine == "dflash":
        drafter_class = DRAFTERS[drafter.drafter].kind.architecture
        imports = [f"from dflash.model import {drafter_class}", f"from transformers import {auto_class}"]
        call = f"drafter.spec_generate(target, input_ids, 32, stop_token_ids={target.stop_token_ids})"
    else:
        drafter_class = "AutoModel"
        imports = [f"from transformers import AutoModel, {auto_class}"]
        call = 'target.generate(input_ids, assistant_model=drafter, speculation_type="dflash", max_new_tokens=32)'
    return [
        *imports,
        "",
        f"target = {auto_class}.from_pretrained({arguments}, use_kernels=False)",
        f"drafter = {drafter_class}.from_pretrained({DRAFTER!r}, dtype=target.dtype)",
        f"output = {call}",
    ]


def _in_a_folder(target: TargetInfo) -> tuple[list[str], str]:
    """Return the commands that fetch a target from the Hub, and its folder."""
    if target.revision:
        return [f"hf download {_shell_arguments(target)} --local-dir target"], "target"
    return [], quote(target.model)


def _shell_arguments(target: TargetInfo) -> str:
    return join([target.model, "--revision", target.revision] if target.revision else [target.model])


def _python_arguments(model: str, revision: str | None) -> str:
    return f"{model!r}, revision={revision!r}" if revision else repr(model)


def _python_folder(model: str, revision: str | None) -> str:
    return f"huggingface_hub.snapshot_download({_python_arguments(model, revision)})" if revision else repr(model)
