"""NVML's view of the GPUs, to tell a fault in the code from a fault in the node.

NVML can block for ever on a sick GPU, so it is asked by a process of its own: `python -m` this module.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

DEADLINE_S = 5.0
RECENT_S = 3600.0

_THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_HARDWARE_THROTTLES = 0x8 | 0x40 | 0x80
# Xids that a program's own fault, such as a bad address, usually causes.
_PROGRAM_XIDS = {13, 31, 43, 45}
# Uncorrectable memory, failed row remapping, NVLink, a GPU off the bus, and its system processor.
_HARDWARE_XIDS = {48, 64, 74, 79, 95, 119, 120, 140}
_XID = re.compile(r"\d+,\d+,(?P<microseconds>\d+),[^;]*;NVRM: Xid \((?P<device>[^)]*)\): (?P<number>\d+)")


@dataclass
class Health:
    facts: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # reasons to drain the node
    missing: list[str] = field(default_factory=list)
    driver: str = ""
    driver_cuda: int = 0  # 12080 for 12.8

    @property
    def advice(self) -> str:
        if self.faults:
            return f"the node may be at fault: {'; '.join(self.faults)}. Drain it and run the job elsewhere."
        gaps = f" ({'; '.join(self.missing)})" if self.missing else ""
        if not self.driver:
            return f"the GPUs' health is not known{gaps}."
        return f"NVML shows no hardware fault{gaps}, so look at the code before the node."


def collect() -> Health:
    try:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            cwd="/",  # `-m` imports from the working directory, which others may be able to write to
        )
    except OSError as error:
        return Health(missing=[f"NVML could not be asked: {error.strerror}"])
    try:
        return Health(**json.loads(child.communicate(timeout=DEADLINE_S)[0]))
    except subprocess.TimeoutExpired:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver for good
            child.communicate(timeout=1)
        return Health(missing=[f"NVML did not answer in {DEADLINE_S:g} s; if nvidia-smi hangs too, drain the node"])
    except ValueError:
        return Health(missing=["the process that asked NVML crashed"])


def _ask_nvml(health: Health) -> None:
    try:
        import pynvml as nvml
    except ImportError:
        health.missing.append("nvidia-ml-py is not installed")
        return

    def ask(function: Callable[..., Any], *arguments: object) -> Any:
        """None for what this GPU does not support."""
        try:
            return function(*arguments)
        except nvml.NVMLError as error:
            lost = "a GPU has fallen off the bus"
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST and lost not in health.faults:
                health.faults.append(lost)
            return None

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        health.missing.append(f"NVML did not start: {error}")
        return
    health.driver = ask(nvml.nvmlSystemGetDriverVersion) or "unknown"
    health.driver_cuda = ask(nvml.nvmlSystemGetCudaDriverVersion) or 0
    for number in range(ask(nvml.nvmlDeviceGetCount) or 0):
        if (gpu := ask(nvml.nvmlDeviceGetHandleByIndex, number)) is not None:
            _describe(nvml, ask, gpu, f"GPU {number}", health)


def _describe(nvml: Any, ask: Callable[..., Any], gpu: object, name: str, health: Health) -> None:
    words = [ask(nvml.nvmlDeviceGetName, gpu) or "unknown"]
    if use := ask(nvml.nvmlDeviceGetUtilizationRates, gpu):
        words.append(f"{use.gpu}% busy")
    if memory := ask(nvml.nvmlDeviceGetMemoryInfo, gpu):
        words.append(f"{memory.used / 2**30:.1f} of {memory.total / 2**30:.0f} GiB")
    power, limit = ask(nvml.nvmlDeviceGetPowerUsage, gpu), ask(nvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
    if power and limit:
        words.append(f"{power / 1000:.0f} of {limit / 1000:.0f} W")
    if degrees := ask(nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU):
        words.append(f"{degrees} C")
    if (reasons := ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu)) is not None:
        throttles = " and ".join(text for bit, text in _THROTTLES.items() if reasons & bit)
        words.append(f"throttled by {throttles}" if throttles else "not throttled")
        if reasons & _HARDWARE_THROTTLES:
            health.faults.append(f"{name} is throttled by {throttles}")
    ecc = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    if (errors := ask(nvml.nvmlDeviceGetTotalEccErrors, gpu, *ecc)) is not None:
        words.append(f"{errors} uncorrected ECC errors")
        if errors:
            health.faults.append(f"{name} has {errors} uncorrected ECC errors")
    if (rows := ask(nvml.nvmlDeviceGetRemappedRows, gpu)) and (rows[2] or rows[3]):
        health.faults.append(
            f"{name} has memory rows that {'could not be' if rows[3] else 'need a reset to be'} remapped"
        )
    health.facts[name] = ", ".join(words)


def add_xids(health: Health, kernel_log: list[str], uptime: float) -> None:
    """NVML gives Xids only to a listener that was there first, so they come from the kernel's log."""
    found = (match for line in kernel_log if (match := _XID.match(line)))
    recent = [match for match in found if uptime - int(match["microseconds"]) / 1e6 < RECENT_S]
    described = []
    for number, device in dict.fromkeys((int(match["number"]), match["device"]) for match in recent):
        described.append(f"{number} on {device}" + " (usually a program's fault)" * (number in _PROGRAM_XIDS))
        if number in _HARDWARE_XIDS:
            health.faults.append(f"the driver logged Xid {number} on {device}")
    health.facts["Xid errors in the last hour"] = ", ".join(described[-20:]) or "none"


def _kernel_log() -> list[str]:
    lines = []
    with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        while record := log.read(8192):
            lines.append(record.decode(errors="replace"))
    return lines


def _main() -> None:
    health = Health()
    _ask_nvml(health)
    if health.driver or os.path.exists("/proc/driver/nvidia"):
        try:
            with open("/proc/uptime") as file:
                add_xids(health, _kernel_log(), float(file.read().split()[0]))
        except OSError:
            health.missing.append("Xid errors were not checked: run `sudo dmesg | grep Xid`")
    print(json.dumps(asdict(health)))


if __name__ == "__main__":
    _main()
