from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings


def test_default_sizes_for_a_27b_target_are_the_published_drafters(store, monkeypatch):
    large = {"width": 5120, "intermediate_size": 17408, "rope_theta": 1e7}
    monkeypatch.setattr(store.manifest, "target", store.manifest.target.model_copy(update=large))
    settings = resolve(TrainSettings(store=store.path, out="unused"), store)
    assert (settings.num_draft_layers, settings.block_size, settings.max_anchors) == (5, 16, 512)
    assert (settings.num_heads, settings.num_kv_heads, settings.head_dim) == (32, 8, 128)
    assert (settings.intermediate_size, settings.rope_theta, settings.gamma) == (17408, 1e7, 7)
