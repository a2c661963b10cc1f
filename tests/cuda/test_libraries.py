"""Loading NVIDIA's libraries."""

from types import SimpleNamespace

import pytest

from hangsafe._device.cuda import driver, libraries
from tests.jobs import run


def test_the_frontend_gets_pytorch_only_when_it_uses_it(tmp_path):
    (tmp_path / "torch.py").write_text("half = 'half'")
    (tmp_path / "cudnn").mkdir()
    (tmp_path / "cudnn/__init__.py").write_text("from . import wrapper")
    (tmp_path / "cudnn/wrapper.py").write_text("try:\n    import torch\nexcept ImportError:\n    torch = None")
    source = """
        import sys
        from hangsafe._device.cuda import libraries

        frontend = libraries.import_frontend()
        print("torch" in sys.modules, frontend.wrapper.torch.half)
    """
    job = run(tmp_path, source)
    assert job.stdout == "False half\n", job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_convolution_does_not_import_pytorch(tmp_path):
    source = """
        import sys
        import hangsafe as hs

        x = hs.nn.functional.conv2d(hs.ones(1, 8, 4, 4, device="cuda"), hs.ones(8, 8, 1, 1, device="cuda"))
        print(x.max().item(), "torch" in sys.modules)
    """
    job = run(tmp_path, source)
    assert job.stdout == "8.0 False\n", job.stderr


@pytest.mark.parametrize(("given", "expected"), [(None, "libcudart.so.13"), ("mine.so", "mine.so")])
def test_the_frontend_is_told_which_runtime_is_loaded(monkeypatch, given, expected):
    runtime = SimpleNamespace(cudaRuntimeGetVersion=lambda version: setattr(version._obj, "value", 13020))
    variables = {"CUDNN_FRONTEND_CUDART_LIB_NAME": given} if given else {}
    monkeypatch.setattr(libraries, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(libraries, "load", lambda name: runtime)
    monkeypatch.setattr(libraries, "import_frontend", lambda: variables["CUDNN_FRONTEND_CUDART_LIB_NAME"])
    assert libraries.cudnn.__wrapped__() == expected


def test_a_gpu_without_64_bit_stream_writes_gets_its_sequence_last(monkeypatch):
    calls = []
    monkeypatch.setattr(driver, "call", lambda name, _, at, value, flags: calls.append((name, at.value, value.value)))
    driver.Gpu.write_word(SimpleNamespace(_writes_64_bits=False), 16, 800, 5 << 32 | 9)
    assert calls == [("cuStreamWriteValue32_v2", 804, 5), ("cuStreamWriteValue32_v2", 800, 9)]
