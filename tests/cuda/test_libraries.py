"""Loading NVIDIA's libraries."""

import pytest

from tests.jobs import run


def test_the_frontend_gets_pytorch_only_when_it_uses_it(tmp_path):
    (tmp_path / "torch.py").write_text("half = 'half'")
    (tmp_path / "cudnn").mkdir()
    (tmp_path / "cudnn/__init__.py").write_text("from . import wrapper")
    (tmp_path / "cudnn/wrapper.py").write_text("try:\n    import torch\nexcept ImportError:\n    torch = None")
    source = """
        import sys
        from hangsafe.backends.cuda import libraries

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
