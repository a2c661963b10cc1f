"""A C++ program with no Python, whose kernel waits for a flag that nothing sets.

The program is compiled here and takes this process's place. A #line directive gives it this file's line numbers.
"""

# repro expect: stalled stream-stalled
# repro needs: gpu, nvcc
# repro says: kernel "net::wait_for_flag<int>"
# repro says: cudaStreamSynchronize at native_stream_sync.py:34
# repro modelled-on: https://github.com/davisking/dlib/issues/1513

import os
import subprocess
import sys

LINES = [
    f'#line {sys._getframe().f_lineno + 1} "{__file__}"',
    "#include <unistd.h>",
    "namespace net {",
    "__global__ void scale(float* values) { values[threadIdx.x] *= 2; }",
    "template <typename T> __global__ void wait_for_flag(volatile T* flag) { while (!*flag) {} }",
    "}",
    "int main() {",
    "  float* values;",
    "  int* flag;",
    "  cudaStream_t stream;",
    "  cudaStreamCreate(&stream);",
    "  cudaMalloc(&values, 128);",
    "  cudaMalloc(&flag, 4);",
    "  cudaMemset(flag, 0, 4);",
    "  alarm(25);",
    "  net::scale<<<1, 32, 0, stream>>>(values);",
    "  net::wait_for_flag<<<1, 1, 0, stream>>>(flag);",  # blamed
    "  cudaStreamSynchronize(stream);",
    "}",
]

with open("program.cu", "w") as source:
    source.write("\n".join(LINES) + "\n")
subprocess.run(["nvcc", "-g", "-O1", "-arch=native", "program.cu", "-o", "program"], check=True)
os.execv("./program", ["./program"])
