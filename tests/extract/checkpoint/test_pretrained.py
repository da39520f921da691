"""A target's tokenizer, template and stop tokens are found, or their absence is told from a failure to fetch them."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import transformers
from transformers.models.auto.tokenization_auto import REGISTERED_FAST_ALIASES, TOKENIZER_MAPPING_NAMES

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.settings import ModelSettings
from dflash_shared.errors import DFlashError
from support.helpers import SIZES, STOP, TEMPLATE
from support.model_hub import COMMIT, serve_as_hub


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "m")


@pytest.fixture
def failing(folder, tmp_path, monkeypatch):
    """Serve the folder as a Hub repository, with no socket. The files that are added to this set get a 503."""
    return serve_as_hub({"us/target": folder}, tmp_path / "cache", monkeypatch)


def from_hub():
    return PretrainedTarget(ModelSettings(model="us/target", revision=COMMIT))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("chat_template.jinja", "template"),
        ("tokenizer_config.json", "template"),
        ("tokenizer.json", "optional_tokenizer"),
        ("generation_config.json", "stop_ids"),
        ("model.safetensors.index.json", "fingerprint"),
        ("model.safetensors", "fingerprint"),
        ("config.json", "config"),
        ("adapter_config.json", "config"),
        ("hf_quant_config.json", "fingerprint"),
    ],
)
def test_a_failed_request_is_reported_as_one_and_can_be_repeated(failing, name, wanted):
    failing.add(name)
    with pytest.raises(DFlashError, match=f"the Hub did not give {name} .*503"):
        getattr(from_hub(), wanted)
    failing.clear()
    assert (from_hub().template, from_hub().stop_ids) == (TEMPLATE, [STOP])


def test_a_failed_request_reaches_the_parent_of_a_worker_process(failing):
    failing.add("tokenizer.json")
    with pytest.raises(DFlashError) as raised:
        _ = from_hub().tokenizer
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_template_is_absent_only_when_the_hub_says_so(failing, folder):
    (folder / "chat_template.jinja").unlink()
    failing.add("chat_template.json")
    with pytest.raises(DFlashError, match=r"the Hub did not give chat_template\.json"):
        _ = from_hub().template
    failing.clear()
    assert from_hub().template is None


def test_a_processors_template_is_read_and_a_damaged_one_is_named(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert PretrainedTarget(ModelSettings(model=str(folder))).template == TEMPLATE
    (folder / "chat_template.json").write_text("{")
    with pytest.raises(DFlashError, match=r"chat_template\.json that cannot be read"):
        _ = PretrainedTarget(ModelSettings(model=str(folder))).template


def test_a_mistral_target_keeps_its_template_where_mistral_common_is_installed(folder, monkeypatch):
    def no_template(*_, **__):
        return SimpleNamespace(chat_template=None)

    transformers.MistralConfig(**SIZES).save_pretrained(folder)
    # These stand in for that package and a tekken.json.
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.resolve_mistral_format", lambda *_, **__: (True, "t")
    )
    monkeypatch.setitem(REGISTERED_FAST_ALIASES, "MistralCommonBackend", SimpleNamespace(from_pretrained=no_template))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template is None
    assert PretrainedTarget(ModelSettings(model=str(folder))).template == TEMPLATE
