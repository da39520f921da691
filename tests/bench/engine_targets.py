"""Write shared/dflash_shared/engine_targets.toml: the targets whose states each engine gives a drafter.

    python tests/bench/engine_targets.py --vllm FOLDER --sglang FOLDER --llama-cpp FOLDER
    python tests/bench/engine_targets.py --python

The first form reads the servers' sources, and imports nothing from them. Each FOLDER holds the package `vllm` or
`sglang`, or is llama.cpp's source tree. The second decodes with a tiny model of every family in the installed `dflash`
and transformers, which takes some minutes. An engine that is not given keeps its lists.
"""

import argparse
import ast
import re
import sys
import tempfile
import textwrap
import tomllib
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.checkpoint.families import MEAN_OF_STREAMS, NEXT_ATTENTION_INPUT, UNSERVED, without_hub_kernels
from support.helpers import ROOT, VOCAB, WIDTH
from support.tiny_families import CAUSAL, FAMILIES, LAYERS, MULTIMODAL, tiny_config, tiny_model

FILE = ROOT / "shared/dflash_shared/engine_targets.toml"
HEADER = "# Written by tests/bench/engine_targets.py. engines.py says what the lists mean.\n"

# What no rule below can see: these take other states than a store holds.
OTHER_STATES = {
    "sglang": "Inkling(?!2)",  # before a layer's last convolution
    "llama.cpp": "Qwen4",  # the mean of the streams, and not the mix that the next attention reads
}
SGLANG_ONLY_DFLASH2 = "MuseGlimmer"  # for the other kinds, it counts the layers from another start
# TensorRT-LLM's source is in no package on PyPI. These classes were read to call `maybe_capture_hidden_states`, or
# are listed with DFlash in its table of supported models.
TENSORRT_LLM = {"GptOssForCausalLM", "LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"}
_TEXT_MODEL = r"(?!.*(Vision|Audio))\w*(Model|ForCausalLM|Decoder$|Backbone)\w*"
_NO_TARGET = r"NextN|MTP|Eagle|Assistant|Embedding|Bidirectional|Decision|Classification|Tokenizer"


@dataclass(frozen=True)
class Class:
    """A class in a source tree, with the module in which its names are looked up."""

    module: "Module"
    node: ast.ClassDef

    @cached_property
    def lineage(self):
        """Itself, and then its bases that are in the tree, depth first."""
        bases = (self.module.find(unparse(base).partition("[")[0]) for base in self.node.bases)
        return [self, *(each for base in bases if base and base != self for each in base.lineage)]

    def methods(self, name):
        """The definitions that a call runs: the nearest, and those that it reaches through `super()`."""
        found = []
        for each in self.lineage:
            for node in each.node.body:
                if isinstance(node, ast.FunctionDef) and node.name == name:
                    found.append((each, node))
                    if not re.search(rf"(super\(.*\)|\b[A-Z]\w+)\.{name}\(", unparse(node)):
                        return found
        return found

    def code(self, name):
        """The code of a method, and of those of the same object that it calls."""
        names, code = [name], ""
        for each in names:
            code += "".join(f"{unparse(node)}\n" for _, node in self.methods(each))
            names += sorted(set(re.findall(r"self\.(\w+)\(", code)) - set(names))
        return code

    @cached_property
    def is_decoder(self):
        return bool(re.search(r"self\.(layers|blocks|h)\b[^=\n]*= ", self.code("__init__")))

    @cached_property
    def part(self):
        """The nearest class that this one builds and that is, or leads to, a stack of layers over tokens."""
        for each in self.lineage:
            names = re.findall(r"\b(?:[a-z]\w*\.)?[A-Z]\w+", unparse(each.node))
            for part in filter(None, map(each.module.find, names)):
                if part in self.lineage or not re.fullmatch(_TEXT_MODEL, part.node.name):
                    continue
                has_tokens = re.search(r"Embedding\w*\(|embed_tokens", part.code("__init__"))
                if (part.is_decoder and has_tokens) or "ForCausalLM" in part.node.name:
                    return part
        return None

    @cached_property
    def chain(self):
        """Itself and its parts, down to the decoder."""
        chain = [self]
        while not chain[-1].is_decoder and chain[-1].part not in (None, *chain):
            chain.append(chain[-1].part)
        return chain


class Module:
    def __init__(self, root, name):
        self.root, self.name = root, name
        path = root / name.replace(".", "/")
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        self.package = name if path.is_dir() else name.rpartition(".")[0]
        self.tree = ast.parse(file.read_text() if file.is_file() else "")
        self.classes, self.imports = {}, {}
        for node in ast.walk(self.tree):  # of several imports of a name, the first is that for CUDA
            if isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, Class(self, node))
            elif isinstance(node, ast.ImportFrom):
                start = self.package.rsplit(".", node.level - 1)[0] if node.level else None
                source = ".".join(filter(None, [start, node.module]))
                for alias in node.names:
                    known = self.imports.get(alias.asname or alias.name)
                    if known is None or ".nvidia" in source:
                        self.imports[alias.asname or alias.name] = (source, alias.name)

    def find(self, name):
        if name in self.classes:
            return self.classes[name]
        prefix, _, last = name.rpartition(".")
        if prefix in self.imports:  # a class in an imported module
            return module(self.root, ".".join(self.imports[prefix])).find(last)
        source, original = self.imports.get(name, (self.name, name))
        return None if source == self.name else module(self.root, source).find(original)

    def value(self, name):
        """The expression that the module assigns to this name, if any."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Assign) and unparse(node.targets[0]) == name:
                return node.value
        return None


module = cache(Module)
unparse = cache(ast.unparse)


def spelling(name):
    return name.replace("_", "").lower()


def transformers_class(family):
    return MULTIMODAL.get(family) or CAUSAL.get(family) or ""


def published_class(family):
    """What its checkpoints have as `architectures`. transformers runs a few families with another's class."""
    name = transformers_class(family)
    is_borrowed = name in ("LlamaForCausalLM", "DeepseekV3ForCausalLM") and not spelling(name).startswith(
        spelling(family)
    )
    return f"{family}ForCausalLM" if is_borrowed else name


@cache
def outline(family):
    """The family's modules without weights, or None if it has no tiny config."""
    try:
        with without_hub_kernels(), torch.device("meta"):
            return getattr(transformers, transformers_class(family))(tiny_config(family))
    except Exception:
        return None


def runs_in_vllms_backend(family):
    """vLLM runs transformers' own code for these. The drafter gets the decoder's `embed_tokens`, as it is."""
    model = outline(family)
    if model is None:
        return False
    inner = model.base_model
    inner = getattr(inner, "language_model", getattr(inner, "text_model", inner))
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    has_only_attention = set(layer_types) <= {"full_attention", "sliding_attention"}
    is_unscaled = type(getattr(inner, "embed_tokens", None)) is torch.nn.Embedding
    return has_only_attention and is_unscaled and not getattr(model, "_is_stateful", False)


def vllm(root):
    registry = module(root, "vllm.model_executor.models.registry")
    native = {}
    for table in ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS"):
        native |= ast.literal_eval(registry.value(table))
    in_backend = set(ast.literal_eval(registry.value("_TRANSFORMERS_SUPPORTED_MODELS")))
    removed = set(ast.literal_eval(registry.value("_PREVIOUSLY_SUPPORTED_MODELS")))

    lists, inner = defaultdict(set), {}
    for architecture, (place, name) in native.items():
        model = module(root, place if place.startswith("vllm.") else f"{registry.package}.{place}").find(name)
        if architecture in in_backend or not model:
            continue
        if not any(each.node.name == "SupportsEagle3" for each in model.lineage):
            continue
        if "init_vllm_registered_model(" in model.code("__init__") and model.part is None:
            lists["wrappers"].add(architecture)
            inner[architecture] = re.findall(r"architectures=\['(\w+)'\]", model.code("__init__"))
        elif re.search("aux_hidden|_maybe_add_hidden_state", model.chain[-1].code("forward")):
            lists["targets"].add(architecture)
        else:
            print(f"vllm: {architecture} has the interface, but {model.chain[-1].node.name} captures nothing")

    for family in FAMILIES:
        architecture = published_class(family)
        # A wrapper that vLLM does not list also needs a processor that suits it, which no model's source shows.
        falls_back = spelling(architecture) not in map(spelling, [*native, *removed]) and family not in MULTIMODAL
        falls_back = falls_back and outline(family) and outline(family).is_backend_compatible()
        named = {each for each in in_backend if spelling(each) == spelling(architecture)}
        if (named or falls_back) and runs_in_vllms_backend(family):
            lists["targets"] |= named or {architecture}

    for wrapper, named in inner.items():
        if named:  # it builds this class, whatever the config says
            lists["wrappers"].remove(wrapper)
            if lists["targets"].issuperset(named):
                lists["targets"].add(wrapper)
    return lists


def sglang(root):
    """Its Transformers backend captures no states."""
    lists = defaultdict(set)
    for file in (root / "sglang/srt/models").glob("*.py"):
        source = module(root, f"sglang.srt.models.{file.stem}")
        entry = source.value("EntryClass")
        for node in getattr(entry, "elts", [entry] if entry else []):
            model = source.find(unparse(node))
            setters = [f"set_{kind}_layers_to_capture" for kind in ("dflash", "dspark")]
            setter = next((each for each in setters if model and model.methods(each)), None)
            if setter is None:
                continue
            name, chain = model.node.name, model.chain
            delegates = [each for each in chain if re.search(rf"self\.[\w.]+\.{setter}\(", each.code(setter))]
            is_connected = all(each.part and each.part.methods(setter) for each in delegates)
            if not is_connected or not re.search(
                "layers?_to_capture|aux_hidden|aux_capture", chain[-1].code("forward")
            ):
                print(f"sglang: {name} has the interface, but {chain[-1].node.name} captures nothing")
            elif name.startswith(SGLANG_ONLY_DFLASH2):
                lists["dflash2"].add(name)
            else:
                lists["targets" if setter == setters[0] else "dspark"].add(name)
    return lists


def llama_cpp(root):
    """A target needs a converter, and a graph that sets `t_layer_inp`."""
    graphs = "\n".join(file.read_text() for file in (root / "src/models").glob("*.cpp"))
    capturing = set()
    for name, body in re.findall(
        r"^(?:\w[^\n(]* )?llama_model_(\w+)::graph(?:<\w+>)?::\w+\((.*?)^}", graphs, re.M | re.S
    ):
        if "t_layer_inp[il] =" in body:
            capturing.add(name)
    header = (root / "src/models/models.h").read_text()
    for name, base, body in re.findall(
        r"^struct llama_model_(\w+) : public llama_model_(\w+) {(.*?)^}", header, re.M | re.S
    ):
        borrowed = re.search(r"using graph = llama_model_(\w+)::graph", body)
        if (borrowed[1] if borrowed else None if "struct graph" in body else base) in capturing:
            capturing.add(name)
    mapping = re.findall(
        r"((?:case LLM_ARCH_\w+:\s*)+)return new llama_model_(\w+)", (root / "src/llama-model.cpp").read_text()
    )
    arch_names = dict(re.findall(r'{ *LLM_ARCH_(\w+), *"([^"]+)"', (root / "src/llama-arch.cpp").read_text()))
    served = {
        arch_names[arch] for cases, name in mapping if name in capturing for arch in re.findall(r"ARCH_(\w+)", cases)
    }
    constants = (root / "gguf-py/gguf/constants.py").read_text()
    served = {arch for arch, name in re.findall(r'MODEL_ARCH\.(\w+): +"([^"]+)"', constants) if name in served}

    drafter = module(root, "conversion.qwen").find("DFlashModel")
    lists = defaultdict(set)
    for file in (root / "conversion").glob("*.py"):
        for converter in module(root, f"conversion.{file.stem}").classes.values():
            code = "\n".join(unparse(each.node) for each in converter.lineage)
            arch = re.search(r"^    model_arch = gguf.MODEL_ARCH.(\w+)", code, re.M)
            decorators = [each for each in converter.node.decorator_list if "register(" in unparse(each)]
            names = {name.value for each in decorators for name in each.args}
            if not names or not arch or arch[1] not in served:
                continue
            if borrows_set_vocab(drafter, converter):
                lists["targets"] |= names
            elif "add_tokenizer_model" not in unparse(converter.methods("set_vocab")[0][1]):  # so Qwen3's can read it
                lists["targets"] |= names
                lists["plain_vocabulary"] |= names
    return lists


def borrows_set_vocab(drafter, converter):
    """The drafter's converter calls the target's `set_vocab` on itself, an object of another class."""
    owner, method = converter.methods("set_vocab")[0]
    if owner in drafter.lineage:
        return True
    code = unparse(method)
    known = "\n".join(unparse(each.node) for each in drafter.lineage)
    is_missing = [name for name in re.findall(r"self\.(\w+)", code) if not re.search(rf"\b{name}\b", known)]
    return "super()" not in code and not is_missing


def is_unfit(family):
    """No store can be made of it, or its LM head has a bias, which the servers drop."""
    model = outline(family)
    if model is None:
        return family in UNSERVED
    has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
    return has_bias or model.config.get_text_config().model_type in UNSERVED


def for_server(engine, lists):
    """Leave out what no store suits, and add the model types of the rest."""
    for key, names in lists.items():
        names = {name for name in names if not re.search(f"{_NO_TARGET}|^({OTHER_STATES.get(engine, '$')})", name)}
        families = {each for each in FAMILIES if spelling(published_class(each)) in map(spelling, names)}
        unfit = set(filter(is_unfit, families))
        lists[key] = (names | families) - unfit - set(map(published_class, unfit))
    # A record without the text model's name is taken to have the wrapper's usual one.
    for family in lists.get("wrappers", set()) & set(FAMILIES):
        if outline(family) and outline(family).config.get_text_config().model_type in lists["targets"]:
            lists["targets"].add(family)
    return lists


def in_python():
    """List the families that load as the card loads them, and that then decode as they do without a drafter."""
    from dflash.model import DFlashDraftModel

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "vocab_size": VOCAB}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "layer_types": ["full_attention"]}
    sizes |= {"block_size": 4, "mask_token_id": 5, "target_layer_ids": [0, LAYERS - 2]}
    sizes |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    drafter = DFlashDraftModel(transformers.Qwen3Config(num_target_layers=LAYERS, **sizes))
    assistant = transformers.AutoModel.from_config(transformers.MuseGlimmerAssistantConfig(**sizes), dtype="float32")
    prompt = torch.arange(10, 22)[None]
    greedy = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": None}
    decoders = {
        "dflash": lambda target: drafter.spec_generate(target, prompt, 10, stop_token_ids=None),
        "transformers": lambda target: target.generate(
            prompt, assistant_model=assistant.eval(), speculation_type="dflash", **greedy
        ),
    }

    tables = {engine: defaultdict(set) for engine in decoders}
    for family in FAMILIES:
        try:
            with tempfile.TemporaryDirectory() as folder, without_hub_kernels():
                tiny_model(family).save_pretrained(folder)
                target, needs_multimodal = loaded(folder)
            text_type = target.config.get_text_config().model_type
            if text_type in (*UNSERVED, *MEAN_OF_STREAMS, *NEXT_ATTENTION_INPUT):  # a store holds other states
                continue
            expected = target.generate(prompt, **greedy)
        except Exception as error:
            print(f"{family}: {error!r:.150}")
            continue
        for engine, decode in decoders.items():
            try:
                assert torch.equal(decode(target), expected), "another output"
            except Exception as error:
                print(f"{family} in {engine}: {error!r:.150}")
                continue
            tables[engine]["targets"].add(family)
            if needs_multimodal:
                tables[engine]["multimodal_class"].add(family)
    return tables


def loaded(folder):
    """Return the model, and whether AutoModelForCausalLM fails to load all its weights."""
    options = {"use_kernels": False, "output_loading_info": True}
    if type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        if not report["missing_keys"]:
            return model, False
    return transformers.AutoModelForMultimodalLM.from_pretrained(folder, **options)[0], True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    servers = {"vllm": vllm, "sglang": sglang, "llama.cpp": llama_cpp}
    for engine in servers:
        parser.add_argument(f"--{engine.replace('.', '-')}", dest=engine, type=Path, metavar="FOLDER")
    parser.add_argument("--python", action="store_true")
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    new = in_python() if options["python"] else {}
    for engine, read in servers.items():
        if options[engine]:
            new[engine] = for_server(engine, read(options[engine]))
    new["tensorrt-llm"] = for_server("tensorrt-llm", {"targets": TENSORRT_LLM})

    old = tomllib.loads(FILE.read_text()) if FILE.exists() else {}
    tables = {engine: {key: names.split() for key, names in lists.items()} for engine, lists in old.items()} | new
    text = HEADER
    for engine, lists in sorted(tables.items()):
        text += f'\n["{engine}"]\n'
        for key, names in sorted(lists.items()):
            text += f'{key} = """\n{textwrap.fill(" ".join(sorted(names)), 120, break_on_hyphens=False)}\n"""\n'
            print(f"{engine} {key}: {len(set(names) & set(FAMILIES))} of transformers' {len(FAMILIES)} model types")
    FILE.write_text(text)


if __name__ == "__main__":
    main()
