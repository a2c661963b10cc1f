import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.jobs import Job

HERE = Path(__file__).parent
IMPORTS = "import ctypes, os, queue, sys, threading, time\nfrom standin import *\nnever = ctypes.c_int()\n"


def compile_once(target, *arguments):
    """Test processes share the result."""
    if not target.exists():
        draft = target.with_name(f"{target.name}.{os.getpid()}")
        subprocess.run(["c++", "-std=c++20", "-pthread", *map(str, arguments), "-o", draft], check=True)
        draft.rename(target)
    return target


@pytest.fixture(scope="session")
def standin(tmp_path_factory, worker_id):
    """The variables of a machine whose driver is the stand-in."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "standin" / "site-packages"
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    compile_once(folder / "libcuda.so.1", *flags, HERE / "driver.cpp")
    shutil.copy(HERE / "standin.py", folder / f"standin.{worker_id}").rename(folder / "standin.py")
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}


@pytest.fixture
def watched(tmp_path, standin):
    def start(source, *options, ranks=0, env=None):
        source = IMPORTS + textwrap.dedent(source)
        if ranks:
            source = f"{RANKS.format(ranks=ranks)}{source}"
        return Job(tmp_path, source, watch=["--stall-after=1", *options], env=standin | (env or {}), timeout=40)

    return start


RANKS = """
import os, subprocess, sys
if len(sys.argv) == 1:
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range({ranks})]
    sys.exit(max(rank.wait() for rank in ranks))
rank = int(sys.argv[1])
"""
