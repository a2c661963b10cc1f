"""Builds an instance of a kernel for the host."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from hangsafe._device.cuda import compiler

SHIM = Path(__file__).with_name("cuda_on_host.h")
CACHE = Path(tempfile.gettempdir(), f"hangsafe-simulated-kernels-{os.getuid()}")


def with_headers(file, seen):
    if file in seen:
        return ""
    seen.add(file)
    return re.sub(r'#include "(.+)"', lambda match: with_headers(match[1], seen), compiler.source(file))


@cache
def build(file, instance):
    """The shim stands in for the intrinsics."""
    source = f"""{SHIM.read_text()}
        namespace device {{
        {with_headers(file, {"intrinsics.cuh"})}
        extern "C" void run(unsigned columns, unsigned rows, unsigned threads, const char* packed) {{
          run_grid([] {{ call(&{instance}); }}, columns, rows, threads, packed);
        }}
        }}"""
    library = CACHE / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not library.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        temporary = library.with_suffix(f".{os.getpid()}")
        flags = "-std=c++20 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
        command = ["c++", *flags.split(), "-x", "c++", "-", "-o", temporary]
        subprocess.run(command, input=source.encode(), check=True)
        temporary.replace(library)
    return ctypes.PyDLL(str(library)).run
