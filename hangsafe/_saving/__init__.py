"""Weights and checkpoints, in safetensors files. `docs/checkpoints.md` is the manual."""

from hangsafe._saving.checkpoints import Checkpoints
from hangsafe._saving.state import load, save

__all__ = ["save", "load", "Checkpoints"]
