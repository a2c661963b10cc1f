"""Compiling one instance of a kernel template with NVRTC."""

from __future__ import annotations

import ctypes
import hashlib
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from hangsafe._device.cuda import disk_cache, libraries

SOURCES = Path(__file__).parent / "kernels"
_generated: dict[str, str] = {}


@cache
def source(file: str) -> str:
    return _generated.get(file) or (SOURCES / file).read_text()


def add_source(text: str) -> str:
    """The name of a file that is nowhere but here."""
    file = f"generated-{hashlib.sha256(text.encode()).hexdigest()[:16]}.cu"
    _generated[file] = text
    return file


@cache
def _headers() -> list[str]:
    return sorted(path.name for path in SOURCES.glob("*.cuh"))


@cache
def fingerprint(file: str) -> str:
    return hashlib.sha256("".join(map(source, [file, *_headers()])).encode()).hexdigest()


@cache
def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    libraries.load("nvrtc").nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def cached(file: str, instance: str, architecture: int) -> tuple[bytes, bytes]:
    """The mangled name of `instance`, such as "gather<float, 2>", and a cubin that holds it."""
    key = f"{version()} {architecture} {instance} {fingerprint(file)}"
    entry = disk_cache.read("kernels", key)
    if entry is None:
        names, cubin = compile_instances(file, [instance], architecture)
        entry = names[0] + b"\n" + cubin
        disk_cache.write("kernels", key, entry)
    name, _, cubin = entry.partition(b"\n")
    return name, cubin


def _strings(texts: list[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_instances(file: str, instances: list[str], architecture: int) -> tuple[list[bytes], bytes]:
    nvrtc, program, headers = libraries.load("nvrtc"), c_void_p(), _headers()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    contents = _strings([source(header) for header in headers])
    text = source(file).encode()
    if nvrtc.nvrtcCreateProgram(byref(program), text, file.encode(), len(headers), contents, _strings(headers)):
        raise RuntimeError(f"NVRTC could not load {file}")
    try:
        for instance in instances:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        options = ["--std=c++17", f"--gpu-architecture=sm_{architecture}"]
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC {version()} could not compile {instances[0]} for sm_{architecture}:\n{log}")
        names = []
        for instance in instances:
            name = c_char_p()
            nvrtc.nvrtcGetLoweredName(program, instance.encode(), byref(name))
            names.append(name.value or b"")
        return names, fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
