"""Pictures that are drawn on the spot, and tiny random vision-language targets with their own processors."""

import base64
import io
import json
import random
from unittest.mock import patch

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dflash_shared import open_store
from support.helpers import FAMILIES, SIZES

COLOURS = ["red", "green", "blue", "orange", "purple", "black", "brown", "pink"]
WORDS = ["open", "closed", "sale", "exit", "coffee", "garden", "station", "library", "market", "river", "north"]
WORDS += ["south", "fresh", "bread", "today", "quiet"]
VLLM_SIZES = {"qwen3_vl": {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.03}}  # for its kernels
VLLM_SIZES["qwen3_5"] = VLLM_SIZES["qwen3_vl"] | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_SPECIAL = ["<|bos|>", "<|turn|>", "<|end|>", "<|spare|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_SPECIAL += ["<|video_pad|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def picture(seed, size=(512, 384)):
    """Shapes, a bar chart or a sign, by the seed."""
    rng = random.Random(seed)
    image = Image.new("RGB", (512, 384), rng.choice(["white", "ivory", "lightgrey", "lightblue"]))
    draw = ImageDraw.Draw(image)
    if seed % 3 == 0:
        for x in rng.sample([90, 255, 420], rng.randint(1, 3)):
            circle = (x, rng.randint(90, 290), rng.randint(40, 80))
            draw.regular_polygon(circle, rng.choice([3, 4, 6, 60]), fill=rng.choice(COLOURS))
    elif seed % 3 == 1:
        font = ImageFont.load_default(22)
        draw.text((180, 8), " ".join(rng.sample(WORDS, 2)).title(), "black", font)
        for number, word in enumerate(rng.sample(WORDS, rng.randint(2, 4))):
            value, left = rng.randint(10, 99), 40 + 115 * number
            draw.rectangle((left, 340 - 2.7 * value, left + 80, 340), fill=rng.choice(COLOURS))
            draw.text((left + 25, 314 - 2.7 * value), str(value), "black", font)
            draw.text((left, 346), word, "black", font)
    else:
        lines = [" ".join(rng.sample(WORDS, 2)) for _ in range(rng.randint(1, 3))]
        draw.multiline_text((30, 60), "\n".join(lines), rng.choice(COLOURS), ImageFont.load_default(56))
    return image.resize(size)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def image_part(image):
    url = "data:image/png;base64," + base64.b64encode(encoded(image)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def row(*turns):
    """A conversation whose turns are each a text, or a list of texts and pictures."""

    def content(turn):
        if isinstance(turn, str):
            return turn
        return [{"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in turn]

    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": content(t)} for n, t in enumerate(turns)]}


def make_vision_target(folder, family, noise=0.05, **text_changes):
    """A family of `qwen3_5`, `qwen3_vl`, `idefics3` and `gemma3`, laid out as its checkpoints are."""
    ids = {token: index for index, token in enumerate(_SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    text = SIZES | {"vocab_size": 280, "max_position_embeddings": 2048}
    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
    named = {}
    folder.mkdir(exist_ok=True)
    if family.startswith("qwen"):
        mark = "<|vision_start|><|image_pad|><|vision_end|>"
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
        vision |= {"depth": 3, "num_heads": 2, "num_position_embeddings": 64}
        if family == "qwen3_5":
            text = FAMILIES["qwen3_5_text"] | {"vocab_size": 280, "max_position_embeddings": 2048}
            rope["partial_rotary_factor"] = 0.25
        else:
            vision["deepstack_visual_indexes"] = [0, 1]
        text |= {"rope_parameters": rope} | text_changes
        third = int(text["head_dim"] * rope.get("partial_rotary_factor", 1)) // 8
        rope["mrope_section"] = [2 * third, third, third]
        vision |= {"hidden_size": text["hidden_size"], "out_hidden_size": text["hidden_size"]}
        config = {f"{name}_token_id": ids[f"<|{name}|>"] for name in ("vision_start", "vision_end")}
        config |= {f"{name}_token_id": ids[f"<|{name}_pad|>"] for name in ("image", "video")}
        pixels = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}
        pixels |= {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
        pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # without these, vLLM does not rescale
        processor = None
        (folder / "video_preprocessor_config.json").write_text(json.dumps({"patch_size": 4, "size": pixels["size"]}))
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        config = {"image_token_id": ids["<image>"]}
        if family == "idefics3":
            mark, processor = "<image>", {"processor_class": "Idefics3Processor", "image_seq_len": 4}
            config["pad_token_id"] = 2
            pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
            pixels["max_image_size"] = {"longest_edge": 16}
        else:
            mark, processor = "<|vision_start|>", {"processor_class": "Gemma3Processor", "image_seq_length": 4}
            config["mm_tokens_per_image"] = 4
            named = {"boi_token": mark, "eoi_token": "<|vision_end|>", "image_token": "<image>"}
            pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text | text_changes, vision_config=vision, **config)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for weight in model.parameters():  # some begin as zeros, which would hide the picture
        weight.add_(noise * torch.randn(weight.shape))
    model.save_pretrained(folder)

    core = Tokenizer(models.BPE(ids, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    options = {"eos_token": "<|end|>", "chat_template": _TEMPLATE.replace("MARK", mark), "extra_special_tokens": named}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    if processor:
        (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


class Reference:
    """A target as transformers' own examples run it: one conversation at a time, through `apply_chat_template`."""

    def __init__(self, model, dtype=torch.float32, **processor_kwargs):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).eval()
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):  # there is no torchvision
            self.processor = transformers.AutoProcessor.from_pretrained(model, video_processor={})
        self.kwargs = processor_kwargs

    def inputs(self, messages, prompt=False):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
        listed = [
            each | {"content": [{"type": "text", "text": each["content"]}]}
            if isinstance(each["content"], str)
            else each
            for each in json.loads(json.dumps(messages))
        ]
        return self.processor.apply_chat_template(listed, processor_kwargs={"images_kwargs": self.kwargs}, **options)

    @torch.no_grad()
    def states(self, inputs, layers):
        """What enters the layer after each anchor layer, which is what vLLM and SGLang give a drafter."""
        found = []
        decoder = self.model.get_decoder().layers
        hooks = [decoder[n + 1].register_forward_pre_hook(lambda _, args: found.append(args[0][0])) for n in layers]
        logits = self.model(**inputs, use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return torch.stack(found, 1), logits


def assert_own_states(store, reference, rows, tolerance=0.004, summary=torch.max):
    """Each document has the tokens and the states of its row. The tolerance is bfloat16's, in every token and layer."""
    store = open_store(store)
    assert len(store.index("train")) == len(rows)
    worst = 0.0
    for document, each in zip(store.documents(), rows, strict=True):
        inputs = reference.inputs(each["messages"])
        states, logits = reference.states(inputs, store.layers)
        length = len(document.tokens)
        assert document.tokens.tolist() == inputs["input_ids"][0, :length].tolist()
        worst = max(worst, summary((document.hidden - states[:length]).norm(dim=-1) / states[:length].norm(dim=-1)))
        assert worst < tolerance
        taught = document.loss_mask[1:]
        likeliest = logits[: length - 1][taught].log_softmax(1).amax(1)
        torch.testing.assert_close(
            document.teacher_logprobs[:-1][taught, 0].float(), likeliest, rtol=0, atol=2 * tolerance
        )
        assert not document.loss_mask[document.tokens == reference.model.config.image_token_id].any()
    return worst
