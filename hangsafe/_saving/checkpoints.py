"""A folder of checkpoints, written in the background, from the latest of which a job resumes."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from pathlib import Path
from typing import Any

import hangsafe as hs
from hangsafe import engine
from hangsafe._base import capturing, membership, trees
from hangsafe._base.checks import type_name
from hangsafe._record import runtime
from hangsafe._saving import random_state, writer
from hangsafe._saving.state import Contents, load
from hangsafe._saving.tensor_file import PARTIAL
from hangsafe._tensor.tensor import Tensor

_VERSION = 1
_OWN = "_checkpoint"  # the key beside the parts
_POOL = engine.Pool("checkpoint", 1)  # of its own, so that a slow disk holds up no other op


class Checkpoints:
    """Each part, such as `model=model`, has `state_dict` and `load_state_dict`, or is a dict that is filled in place.

    Rank 0 writes the parts. Every other rank writes only its random state, in a small file beside them.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int | None = 3, **parts: Any) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"Checkpoints: got keep={keep!r}, expected 1 or more, or None for all")
        if not parts or _OWN in parts:
            raise ValueError("Checkpoints: name what to save, as in model=model, optimizer=optimizer")
        for name, part in parts.items():
            if not isinstance(part, dict) and not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(f"Checkpoints: {name} is a {type_name(part)}, expected a dict or load_state_dict()")
            if isinstance(part, dict) and _is_state_dict(name, part):
                raise TypeError(f"Checkpoints: {name} is a state dict, expected the object that resume() is to load")
        self._folder = Path(folder).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._keep, self._parts = keep, parts
        self._written = engine.Var("checkpoint")
        self._last_step: int | None = None  # that this job has saved or resumed from
        self._claim: writer.Claim | None = None

    def latest(self) -> Path | None:
        """The newest whole checkpoint."""
        steps = self._steps(0)
        return self._path(steps[-1], 0) if steps else None

    def save(self, step: int) -> None:
        """Copies the state now, and writes it in the background. Waits first for the previous save."""
        capturing.refuse("saving a checkpoint")
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise ValueError(f"Checkpoints.save: got step={step!r}, expected a whole number that is 0 or more")
        step, rank = operator.index(step), membership.rank_and_size()[0]
        self.wait()
        if rank == 0:
            self._refuse_to_mix_runs(step)
            self._claim = writer.claim(self._folder)
        state = self._state() if rank == 0 else {}
        contents = Contents({**state, _OWN: {"version": _VERSION, "step": step, "random": random_state.get()}})
        # Copied on their own device, so this thread does not wait for a GPU.
        contents.tensors = {name: tensor.clone() for name, tensor in contents.tensors.items()}
        self._last_step = step

        def write() -> None:
            contents.write(str(self._path(step, rank)))
            writer.unwritten.pop(self, None)
            self._tidy(step, rank)

        writer.unwritten[self] = self._path(step, rank)
        engine.push(write, writes=[self._written], name=f"save checkpoint {step}", pool=_POOL)

    def wait(self) -> None:
        """Waits until the last save is on disk, and raises its error, once, if it failed."""
        try:
            self._written.wait()
        except Exception:
            if self._written._failure is not None:
                self._written = engine.Var("checkpoint")
                writer.unwritten.pop(self, None)
            raise

    def resume(self) -> int:
        """Loads the latest checkpoint into the parts and returns its step, or 0 if there is none."""
        self.wait()
        rank, ranks = membership.rank_and_size()
        steps = self._steps(0)
        if ranks > 1:
            self._check_ranks_agree(steps[-1] if steps else -1)
        if not steps:
            return 0
        step = steps[-1]
        path = self._path(step, 0)
        state = self._read(path)
        if missing := [name for name in self._parts if name not in state]:
            held = [name for name in state if name != _OWN]
            raise ValueError(f"{path}: it holds {held}, but not {missing}. Nothing was changed")
        own_path = self._path(step, rank)
        own = state if rank == 0 else self._read(own_path) if own_path.exists() else None
        self._load(state, path)
        if own is not None:
            random_state.restore(own[_OWN]["random"], self)
        if rank == 0:
            runtime.warn(f"resuming from {path}")
        self._last_step = step
        return step

    def _state(self) -> dict[str, Any]:
        return {name: part if isinstance(part, dict) else part.state_dict() for name, part in self._parts.items()}

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            state = load(path)
        except ValueError as error:
            raise ValueError(f"{error}. Move it away to resume from the checkpoint before it") from None
        if (
            not isinstance(state, dict)
            or not isinstance(state.get(_OWN), dict)
            or state[_OWN].get("version") != _VERSION
        ):
            raise ValueError(f"{path}: it is not a checkpoint of format {_VERSION}, which this hangsafe resumes from")
        return state

    def _load(self, state: dict[str, Any], path: Path) -> None:
        """All of the parts, or none."""
        leaves, structure = trees.flatten(self._state())
        before = trees.unflatten(
            structure, [hs.tensor(x, device="cpu") if isinstance(x, Tensor) else x for x in leaves]
        )
        loaded: list[str] = []
        for name, part in self._parts.items():
            try:
                _load_part(part, state[name])
            except Exception as error:
                for earlier in loaded:
                    _load_part(self._parts[earlier], before[earlier])
                raise ValueError(f"{path}: its {name} does not fit, and nothing was changed: {error}") from error
            loaded.append(name)

    def _check_ranks_agree(self, step: int) -> None:
        rank, ranks = membership.rank_and_size()
        found = hs.tensor([step if other == rank else 0 for other in range(ranks)])
        hs.dist.all_reduce(found)
        if len(set(found.tolist())) > 1:
            raise RuntimeError(
                f"{self._folder}: the ranks find different latest steps, {found.tolist()}, where -1 is none. "
                "Checkpoints need a folder that all ranks share"
            )

    def _refuse_to_mix_runs(self, step: int) -> None:
        """Or another run's files would be removed as old, or taken for this one's latest."""
        steps = self._steps(0)
        if steps and self._last_step is None:
            raise FileExistsError(
                f"{self._folder} holds step {steps[-1]} of an earlier run: call resume() first, or use another folder"
            )
        if steps and step < steps[-1]:
            raise ValueError(f"Checkpoints.save: got step {step}, but {self._folder} already holds step {steps[-1]}")
        if steps and self._last_step is not None and steps[-1] > self._last_step and self._path(steps[-1], 0).is_file():
            raise FileExistsError(
                f"{self._folder} holds step {steps[-1]}, which this job did not write: another is saving here too"
            )

    def _path(self, step: int, rank: int) -> Path:
        return self._folder / f"step-{step:09}{_ending(rank)}"

    def _steps(self, rank: int) -> list[int]:
        pattern = re.compile(rf"step-([0-9]{{9,}}){re.escape(_ending(rank))}")
        return sorted(int(match[1]) for name in os.listdir(self._folder) if (match := pattern.fullmatch(name)))

    def _tidy(self, step: int, rank: int) -> None:
        """Removes this rank's old checkpoints, and what was half written when a job was killed."""
        doomed = list(self._folder.glob(f".step-*[0-9]{_ending(rank)}.*{PARTIAL}"))
        if rank == 0:
            doomed = [path for path in doomed if ".rank-" not in path.name]
        if self._keep is not None:
            # A small file may be written before rank 0's, so the one that goes with rank 0's latest is kept too.
            keep = self._keep + (rank > 0)
            doomed += [self._path(old, rank) for old in [each for each in self._steps(rank) if each <= step][:-keep]]
        for path in doomed:
            with contextlib.suppress(FileNotFoundError):
                path.unlink()


def _ending(rank: int) -> str:
    return f".rank-{rank}.safetensors" if rank else ".safetensors"


def _is_state_dict(name: str, part: dict[Any, Any]) -> bool:
    """What torch.save is given. Taken for a dict of the user's own, it would be resumed and its owner would not."""
    if "param_groups" in part or "base_lrs" in part or name.endswith("state_dict"):
        return True
    return name == "model" and any(isinstance(value, Tensor) for value in part.values())


def _load_part(part: Any, state: Any) -> None:
    if isinstance(part, dict):
        loaded = dict(state)
        part.clear()
        part.update(loaded)
    else:
        part.load_state_dict(state)
