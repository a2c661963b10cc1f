"""GPT-2 and ViT at a small size. `published.py` compares the real ones with transformers'."""

import json

import numpy as np
import pytest

import hangsafe as hs
from hangsafe.nn import functional as F

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 50, "n_positions": 16}


def small_gpt(folder):
    """Saves a model in `folder`, as the hub's first GPT-2 is laid out."""
    hs.manual_seed(0)
    model = hs.models.GPT2(2, 2, 32, 50, 16)
    weights = {key.removeprefix("transformer."): value for key, value in model.state_dict().items()}
    hs.save(weights | {"h.0.attn.bias": hs.ones(1, 1, 16, 16)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return model


def test_a_folder_gives_the_model_that_was_saved(tmp_path):
    saved, tokens = small_gpt(tmp_path), hs.arange(12).reshape(2, 6)
    assert hs.equal(hs.models.from_pretrained(tmp_path, dropout=0.5)(tokens), saved(tokens))


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (None, FileNotFoundError, "config.json.*snapshot_download"),
        ("{", ValueError, "is not JSON"),
        ("{}", ValueError, "model_type=None"),
        (json.dumps(CONFIG | {"model_type": "bert"}), ValueError, "model_type='bert'"),
        (json.dumps(CONFIG | {"activation_function": "relu"}), ValueError, "activation_function='relu'"),
        (json.dumps(CONFIG | {"n_layer": 3}), RuntimeError, "transformer.h.2"),
    ],
)
def test_a_folder_that_does_not_fit_is_explained(tmp_path, config, error, message):
    small_gpt(tmp_path)
    path = tmp_path / "config.json"
    path.unlink() if config is None else path.write_text(config)
    with pytest.raises(error, match=message):
        hs.models.from_pretrained(tmp_path)


def test_generating_reuses_keys_and_goes_on_past_the_context(tmp_path, device):
    model = small_gpt(tmp_path)
    for parameter in model.parameters():  # large enough for every earlier token to matter
        hs.nn.init.normal_(parameter, std=0.5)
    model.to(device, hs.float64)
    expected = prompt = hs.tensor([[1, 2, 3], [4, 5, 6]], device=device)
    for _ in range(20):
        expected = hs.cat([expected, model(expected[:, -16:])[:, -1].argmax(1, keepdim=True)], 1)
    assert len(expected[:, 3:].unique()) > 2
    assert model.generate(prompt, 20, temperature=0).tolist() == expected.tolist()
    assert model.generate(prompt, 20, top_k=1).tolist() == expected.tolist()
    assert model.generate(prompt, 20, temperature=5).tolist() != expected.tolist()


def test_a_small_vit_learns_in_a_captured_step(device):
    hs.manual_seed(0)
    model = hs.models.ViT(4, 2, 2, 32, 64, image_size=8, patch_size=4, dropout=0.1).to(device)
    optimizer = hs.optim.AdamW(model.parameters(), lr=3e-3)

    @hs.capture
    def step(images, labels):
        optimizer.zero_grad()
        with hs.autocast(device, hs.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batch = hs.randn(8, 3, 8, 8, device=device), hs.arange(8, device=device) % 4
    losses = [step(*batch).item() for _ in range(20)]
    assert losses[0] > 1 and np.mean(losses[-3:]) < 0.3
