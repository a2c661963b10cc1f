"""Published weights against transformers and PyTorch. It downloads 850 MB, so only .ci/run runs it."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download

import hangsafe as hs
from benchmarks import torch_models

RANDOM = np.random.default_rng(0)
MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, RANDOM.integers(0, 50257, (2, 48))),
    "google/vit-base-patch16-224": (
        transformers.AutoModelForImageClassification,
        RANDOM.uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(name):
    kind, inputs = MODELS[name]
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    with torch.no_grad(), hs.no_grad():
        expected = kind.from_pretrained(folder, use_kernels=False)(torch.tensor(inputs)).logits.numpy()
        logits = hs.models.from_pretrained(folder)(hs.tensor(inputs)).numpy()
    print(f"{name}: the largest difference is {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_published_weights_give_pytorchs_logits(name, parameters, tmp_path):
    path = hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    ours, theirs = getattr(hs.models, name)().eval(), getattr(torch_models, name)().eval()
    ours.load_state_dict(hs.load(path))
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert sum(parameter.numel() for parameter in ours.parameters()) == parameters
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), hs.no_grad():
        np.testing.assert_allclose(ours(hs.tensor(images.numpy())).numpy(), theirs(images), rtol=0, atol=1e-3)

    hs.save(ours.state_dict(), tmp_path / "saved.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "saved.safetensors"), theirs.state_dict())
