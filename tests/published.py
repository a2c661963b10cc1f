"""Published GPT-2 and ViT weights against transformers. It downloads 700 MB, so only .ci/run runs it."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import hangsafe as hs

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
