import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"


@pytest.mark.timeout(600)
def test_thread_sanitizer_is_clean(tmp_path):
    compiler = os.environ.get("CXX", "c++")
    flags = ["-std=c++20", "-g1", "-fsanitize=thread", "-pthread", f"-I{SOURCES}", "-o", str(tmp_path / "stress")]

    def build(text):
        return subprocess.run([compiler, *flags, "-xc++", "-"], input=text, text=True, capture_output=True)

    if shutil.which(compiler) is None or build("int main() {}").returncode != 0:
        pytest.skip("needs a C++ compiler with ThreadSanitizer")
    parts = "engine", "graph", "journal", "watchdog"
    files = [path for part in parts for path in sorted(SOURCES.glob(f"{part}/*.cpp"))]
    built = build("".join(f'#include "{path}"\n' for path in [*files, HERE / "stress.cpp"]))
    assert built.returncode == 0, built.stderr

    command = [str(tmp_path / "stress"), str(tmp_path / "journals")]
    result = subprocess.run(command, text=True, capture_output=True, timeout=240)
    if "unexpected memory mapping" in result.stderr:
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        result = subprocess.run(
            ["setarch", platform.machine(), "-R", *command], text=True, capture_output=True, timeout=240
        )
    assert (result.returncode, result.stdout, result.stderr) == (0, "6000 ops\n", "")
