"""Puts the CUDA and NCCL recorders into a job's environment: links in its run folder, which leads its library path."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from hangsafe import _native
from hangsafe._base.settings import Settings

from ..console import say

FRONT = Path(_native.__file__).with_name("libhangsafe_front.so")
_DRIVER, _DRIVERS_OTHER_NAME, _PROFILER = "libcuda.so.1", "libhangsafe_driver.so", "libnccl-profiler.so"
_LINK_MAP = 2  # RTLD_DI_LINKMAP


def recorder_variables(folder: Path, settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    """Nothing without a driver of CUDA 12 or later, so that loading one fails or works just as it does unwatched."""
    driver = _load(_DRIVER) if settings.record_cuda and not set(":;$") & set(str(folder)) else None
    if driver is None or not hasattr(driver, "cuGetProcAddress_v2"):
        return {}
    if hasattr(driver, "ncclProfiler_v5"):  # an outer `hangsafe run` has put the recorders there
        return {}
    links = {_DRIVERS_OTHER_NAME: _path_of(driver), _DRIVER: FRONT}
    if (unversioned := _load("libcuda.so")) and unversioned._handle == driver._handle:
        links["libcuda.so"] = FRONT
    if settings.record_nccl and (theirs := _users_profiler(variables)):
        say(f"NCCL loads one profiler plugin, and {theirs} is yours, so only PyTorch's collectives are recorded")
    elif settings.record_nccl:
        links[_PROFILER] = FRONT
    try:
        for name, target in links.items():
            with contextlib.suppress(FileExistsError):  # the ranks of a host may share the folder
                (folder / name).symlink_to(target)
    except OSError as error:
        say(f"cannot record the job's CUDA calls: {error}")
        return {}
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), variables.get("LD_LIBRARY_PATH")])),
        # NCCL's threads spin while a collective waits, and only their names tell that from work.
        "NCCL_SET_THREAD_NAME": variables.get("NCCL_SET_THREAD_NAME", "1"),
    }


def _users_profiler(variables: Mapping[str, str]) -> str | None:
    """NCCL tries the one that is named, then the one of the default name, then its network plugin."""
    if named := variables.get("NCCL_PROFILER_PLUGIN"):
        return f"NCCL_PROFILER_PLUGIN={named}"
    network = variables.get("NCCL_NET_PLUGIN", "libnccl-net.so").split(",")[0]
    for name in (_PROFILER, network, f"libnccl-net-{network}.so"):
        library = _load(name) if name else None
        if library and any(hasattr(library, f"ncclProfiler_v{version}") for version in range(1, 16)):
            return name
    return None


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _path_of(library: ctypes.CDLL) -> Path:
    link_map = ctypes.POINTER(ctypes.c_char_p)()  # its second word is the name
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map[1])).absolute()
