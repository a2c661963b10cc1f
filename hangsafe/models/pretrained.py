"""Building a model from a folder as Hugging Face lays it out."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import hangsafe as hs
from hangsafe import nn
from hangsafe.models.gpt import GPT2
from hangsafe.models.vit import ViT


class _Kind(NamedTuple):
    build: Callable[..., nn.Module]
    options: dict[str, str]  # the config's name for each of the model's options
    fixed: dict[str, tuple[Any, ...]]  # what the model has no option for, with the values that it computes


_KINDS = {
    "gpt2": _Kind(
        GPT2,
        {
            "layers": "n_layer",
            "heads": "n_head",
            "width": "n_embd",
            "vocabulary": "vocab_size",
            "context": "n_positions",
            "dropout": "resid_pdrop",
            "eps": "layer_norm_epsilon",
        },
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "tie_word_embeddings": (True,),
        },
    ),
    "vit": _Kind(
        ViT,
        {
            "num_classes": "num_labels",
            "layers": "num_hidden_layers",
            "heads": "num_attention_heads",
            "width": "hidden_size",
            "hidden": "intermediate_size",
            "image_size": "image_size",
            "patch_size": "patch_size",
            "in_channels": "num_channels",
            "dropout": "hidden_dropout_prob",
            "eps": "layer_norm_eps",
        },
        {"hidden_act": ("gelu",)},
    ),
}


def from_pretrained(folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """A GPT-2 or a ViT from config.json and model.safetensors, in evaluation mode. `options` replace the config's."""
    path = Path(folder, "config.json")
    if not path.is_file():
        raise FileNotFoundError(
            f"from_pretrained: there is no {path}. For a model on the hub, pass the folder that "
            "huggingface_hub.snapshot_download gives."
        )
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"from_pretrained: {path} is not JSON: {error}") from None
    kind = _KINDS.get(config.get("model_type"))
    for name, valid in ({"model_type": tuple(_KINDS)} if kind is None else kind.fixed).items():
        if config.get(name, kind and valid[0]) not in valid:
            raise ValueError(f"from_pretrained: {path} has {name}={config.get(name)!r}, expected one of {valid}")
    assert kind is not None
    config.setdefault("num_labels", len(config.get("id2label", range(2))))
    model = kind.build(**{ours: config[theirs] for ours, theirs in kind.options.items() if theirs in config} | options)
    model.load_state_dict(hs.load(Path(folder, "model.safetensors")))
    return model.eval()
