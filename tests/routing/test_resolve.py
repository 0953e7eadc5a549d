import pytest

from runtime_host.models import load_model
from runtime_host.routing import resolve
from runtime_host.routing.bundles import select
from runtime_host.spec import LoadError


@pytest.mark.parametrize(("name", "runtime_class"), [("MODEL.GGUF", "llama-cpp"), ("Model.LiteRTLM", "litert-lm")])
def test_a_suffix_counts_in_any_case(tmp_path, name, runtime_class):
    (tmp_path / name).touch()
    assert resolve(str(tmp_path / name)).runtime_class == runtime_class


@pytest.mark.parametrize("index", ['{"weight_', "[]", '{"weight_map": {"a": 1}}'])
def test_a_damaged_index_in_the_hubs_cache_is_named(tiny, tmp_path, monkeypatch, index):
    for name in "config.json", "tokenizer.json":
        (tmp_path / name).symlink_to(tiny / name)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    with pytest.raises(LoadError, match=r"index\.json"):
        load_model(resolve("org/model").path)


@pytest.mark.parametrize("name", ["~nobody-at-all/model", "~nobody-at-all/manifest.json"])
def test_a_home_that_does_not_exist_is_named(name):
    with pytest.raises(LoadError, match=f"Cannot look for {name}"):
        select(name)
