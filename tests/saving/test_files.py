import json
import math
import os
import struct

import numpy as np
import pytest
import safetensors.torch
import torch

import hangsafe as hs

TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.safetensors"


def test_files_go_to_and_from_the_safetensors_library(path, device):
    values = torch.randn(2, 3, 4, 5).abs() * 20
    theirs = {name: values.to(getattr(torch, name)) for name in TYPES}
    theirs |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "naïve": torch.ones(3, dtype=torch.bool)}
    safetensors.torch.save_file(theirs, path)
    ours = hs.load(path, device)
    assert all(ours[name].dtype is getattr(hs, name) and ours[name].device.type == device for name in TYPES)
    ours["float32"] = ours["float32"].contiguous(memory_format=hs.channels_last)
    hs.save(ours, path)
    torch.testing.assert_close(safetensors.torch.load_file(path), theirs, rtol=0, atol=0)


def test_nested_state_comes_back_as_it_was(path):
    plain = {1: (0.9, None), "1": [True, "é", 2**70, -math.inf], "tensor": {}, "__metadata__": {"dict": []}}
    hs.save({"plain": plain, "a": {"b": np.arange(2)}, "a.b": torch.ones(1)}, path)
    state = hs.load(path)
    assert (state["plain"], state["a"]["b"].tolist(), state["a.b"].tolist()) == (plain, [0, 1], [1])


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    hs.save({"x": 1}, path)
    with pytest.raises(TypeError, match=r"'model' is a Linear.*state_dict"):
        hs.save({"model": hs.nn.Linear(1, 1)}, path)
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="No space.*modèle 1.safetensors'"):
        hs.save({"x": 2}, path)
    assert (hs.load(path), os.listdir(path.parent)) == ({"x": 1}, [path.name])


def test_every_truncation_is_named(path):
    hs.save({"first": hs.ones(2), "second": hs.ones(2)}, path)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"modèle 1.safetensors: .*byte {size}") as caught:
            hs.load(path)
    assert "in 'second'" in str(caught.value)


def with_header(header, length=None):
    text = json.dumps(header).encode()
    return struct.pack("<Q", length or len(text)) + text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (with_header({}, 2**60), "claims a header of 1152921504606846976 bytes"),
        (with_header({"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}), "truncated.* in 'x'"),
        (with_header({"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 0]}}), "'x' claims the shape"),
        (with_header({"x": {"dtype": "U8", "shape": [-1], "data_offsets": [1, 0]}}), "entry for 'x' is damaged"),
        (with_header({"x": 3}), "entry for 'x' is damaged"),
        (with_header({"__metadata__": {"hangsafe": '{"version": 2}'}}), "format 2"),
        (b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
    ],
    ids=range(7),
)
def test_a_bad_header_is_refused(path, content, problem):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"modèle 1.safetensors: .*{problem}"):
        hs.load(path)


def test_a_pickle_is_refused_with_advice(path):
    torch.save({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="unpickles nothing. Convert it"):
        hs.load(path)


def test_what_torch_load_gives_is_converted(tmp_path):
    weight = torch.tensor([1.5, -2.0])
    state = {"parameter": torch.nn.Parameter(weight), "short": weight.bfloat16(), "counts": {np.int64(3): 1}}
    hs.save(state, tmp_path / "file")
    loaded = hs.load(tmp_path / "file")
    assert loaded["parameter"].tolist() == loaded["short"].tolist() == [1.5, -2.0]
    assert (loaded["short"].dtype, loaded["counts"]) == (hs.bfloat16, {3: 1})


def test_a_pointer_in_place_of_the_weights_is_shown(tmp_path):
    (tmp_path / "file").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git-lfs"):
        hs.load(tmp_path / "file")


def test_saving_keeps_a_files_mode(tmp_path):
    path = tmp_path / "private"
    path.touch(0o600)
    hs.save(hs.ones(2), path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert hs.load(path, lambda tensor, where: tensor, weights_only=True).tolist() == [1, 1]


def test_a_modules_version_is_saved(tmp_path):
    seen = []

    class Layer(hs.nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version") is None:
                seen.append(None)
                raise ValueError("expected a version")
            seen.append(metadata["version"])
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = hs.nn.Sequential(Layer(1, 1))
    hs.save({"model": model.state_dict()}, tmp_path / "file")
    Layer._version = 3
    model.load_state_dict(hs.load(tmp_path / "file")["model"])
    model.load_state_dict(dict(model.state_dict()))
    assert seen == [2, None, 3]
