"""Rank 1 is stopped again and again, but always continued."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import os
import signal
import subprocess

import hangsafe as hs

hs.dist.init()
for _ in range(4):
    if hs.dist.get_rank() == 1:
        with subprocess.Popen(f"while sleep 0.8; do kill -CONT {os.getpid()}; done", shell=True) as waker:
            os.kill(os.getpid(), signal.SIGSTOP)
            waker.kill()
    hs.dist.all_reduce(hs.ones(4))
