"""First lines for a test's program, which make it start itself again under a launcher."""

import textwrap


def under_torchrun(source, ranks=2):
    return f"""
import os, sys
if "RANK" not in os.environ:
    import socket
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={{port}}"]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, __file__])
{textwrap.dedent(source)}"""
