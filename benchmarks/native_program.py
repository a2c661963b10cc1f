"""Builds a benchmark that is written in C++ against the native core."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parent / "csrc"


def build(name: str, parts: list[str], folder: Path) -> Path:
    """Compiles `name`.cpp with those folders of csrc/, as one unit like the module itself."""
    files = [*(file for part in parts for file in sorted((SOURCES / part).glob("*.cpp"))), HERE / f"{name}.cpp"]
    flags = ["-std=c++20", "-O2", "-pthread", f"-I{SOURCES}", "-o", str(folder / name)]
    text = "".join(f'#include "{file}"\n' for file in files)
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "-xc++", "-"], input=text, text=True, check=True)
    return folder / name
