from support.helpers import extract


def test_a_dry_run_counts_without_weights_and_writes_nothing(store, store_flags, target, tmp_path):
    (tmp_path / "config.json").write_bytes((target / "config.json").read_bytes())
    flags = store_flags | {"model": tmp_path, "store": tmp_path / "s", "final_hidden": True}
    plan = extract.json("run", dry_run=True, **flags)
    facts = extract.json("info", store.path)
    for name in ("documents", "tokens", "supervised_tokens", "shards", "layers"):
        assert plan[name] == facts[name], name
    assert 0.6 < plan["bytes"] / facts["bytes"] < 1.2
    assert plan["free_bytes"] > 0
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
