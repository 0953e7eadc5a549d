import shutil
import stat
from types import SimpleNamespace

from runtime_host.documents.reader import write_json
from runtime_host.spec import cache_load, cache_save, source_digest, write_whole
from runtime_host.verify.records import Check, Record


def test_a_nearly_full_disk_stops_only_what_can_be_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 30))
    cache_save("kernels", str(tmp_path), b"code")
    write_whole(tmp_path / "key", b"sec", b"ret")
    assert cache_load("kernels", str(tmp_path)) is None
    [file] = tmp_path.iterdir()
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"secret", 0o600)


def test_a_document_keeps_its_permissions_and_is_not_written_through_a_link(tmp_path):
    (blob := tmp_path / "blob").write_text("{}")
    blob.chmod(0o666)
    (file := tmp_path / "document").symlink_to(blob)
    write_json(file, {"a": 1})
    assert (blob.read_text(), file.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == ("{}", False, 0o666)


def test_a_digest_follows_nested_sources_and_what_is_named_besides(tmp_path):
    (tmp_path / "inner").mkdir()
    digests = {source_digest(tmp_path), source_digest(tmp_path, besides="LLVM 22")}
    for text in "a = 1", "a = 2":
        (tmp_path / "inner" / "kernel.py").write_text(text)
        digests.add(source_digest(tmp_path))
    assert len(digests) == 4


def test_models_that_are_verified_at_once_keep_each_others_checks(tmp_path):
    one, other = (Record.of("mine", None, str(tmp_path)) for _ in range(2))
    one.add({"Rope": Check(status="fail", report="wrong")})
    other.add({"Linear": Check(status="pass", report="right")})
    assert Record.of("mine", None, str(tmp_path)).checks.keys() == {"Rope", "Linear"}
