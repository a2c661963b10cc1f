"""With CUDA_LAUNCH_BLOCKING=1, a kernel that waits for the host's next line keeps that line from running."""

# repro expect: stalled launch-blocking
# repro needs: gpu
# repro env: CUDA_LAUNCH_BLOCKING=1
# repro says: kernel "wait_for_flag"
# repro modelled-on: https://github.com/NVIDIA/nccl/issues/750

from _flag import Flag, setting_up

with setting_up():
    go = Flag()
    go.launch_waiting_kernel()
go.clear()
go.kernel((1,), (1,), go.arguments())  # blamed
go.set()
