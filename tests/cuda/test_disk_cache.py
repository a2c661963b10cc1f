import multiprocessing
from types import SimpleNamespace

import pytest

from hangsafe._device.cuda import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "settings", SimpleNamespace(current=lambda: SimpleNamespace(cache_dir=tmp_path)))
    return tmp_path


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_entry_is_a_miss_and_is_rebuilt(folder, damage):
    disk_cache.write("kernels", "key", b"compiled" * 10)
    (entry,) = folder.glob("*/kernels/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read("kernels", "key") is None
    disk_cache.write("kernels", "key", b"again")
    assert disk_cache.read("kernels", "key") == b"again"


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    (folder / "v1").touch()
    disk_cache.write("plans", "key", b"plan")
    assert disk_cache.read("plans", "key") is None


def test_ranks_that_write_at_once_always_read_a_whole_entry(folder):
    contents = [bytes([rank]) * 100_000 for rank in range(3)]

    def rank(content):
        for _ in range(50):
            disk_cache.write("plans", "key", content)
            assert disk_cache.read("plans", "key") in contents

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(content,)) for content in contents]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(list(folder.glob("*/plans/*"))) == 1
