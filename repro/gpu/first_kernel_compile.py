"""CuPy compiles a kernel inside an op, for longer than the threshold."""

# repro expect: healthy
# repro needs: gpu
# repro env: CUPY_CACHE_IN_MEMORY=1
# repro env: CUDA_CACHE_DISABLE=1
# repro stall-after: 1

import time

import cupy
from _flag import warm_up

import hangsafe as hs

x, _ = warm_up()


def build(steps):
    body = "".join(f"y = sinf(y) + {step};" for step in range(steps))
    with hs.cuda.op("unrolled", writes=[x]) as (array,):
        source = f'extern "C" __global__ void unrolled(float* x) {{ float y = *x; {body} *x = y; }}'
        cupy.RawKernel(source, "unrolled")((1,), (1,), (array,))


steps, seconds = 200, 0
while seconds < 1.5:
    started = time.monotonic()
    build(steps)
    steps, seconds = steps * 2, time.monotonic() - started
print(x.sum().item())
