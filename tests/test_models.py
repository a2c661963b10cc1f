import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import hangsafe as hs
from benchmarks import torch_models
from benchmarks.loss_curves import CASES, curves


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_published_weights_give_pytorchs_logits(name, parameters, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    ours, theirs = getattr(hs.models, name)().eval(), getattr(torch_models, name)().eval()
    ours.load_state_dict(hs.load(path))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert sum(parameter.numel() for parameter in ours.parameters()) == parameters
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), hs.no_grad():
        np.testing.assert_allclose(ours(hs.tensor(images.numpy())).numpy(), theirs(images), rtol=0, atol=1e-3)

    hs.save(ours.state_dict(), tmp_path / "saved.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "saved.safetensors"), theirs.state_dict())


@pytest.mark.parametrize("name", CASES)
def test_the_first_steps_follow_pytorch(name):
    ours, theirs = curves(name, steps=2)
    np.testing.assert_allclose(ours, theirs, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("name", CASES)
def test_twenty_captured_steps_follow_pytorch(name):
    # In a process of its own, which has TF32 off from the start.
    command = [sys.executable, "-m", "benchmarks.loss_curves", name, "--device=cuda"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    first, last, percent, _ = (float(word.rstrip("%")) for word in result.stdout.split()[-4:])
    assert last < first and percent < 1, result.stdout
