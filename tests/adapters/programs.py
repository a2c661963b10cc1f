"""For each library: a program that is healthy for a while, prints "healthy", and then hangs at `# blamed`."""

import sys

# Goes before a command. Some of the libraries look for a cloud or a route as they start.
_BRING_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""
ON_LOOPBACK = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _BRING_UP]

# Its sleep is in an orphan, so that it excuses nothing.
CLIENT = """
import os, socket, sys
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
get = f"{sys.executable} -S -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1]).read()' http://127.0.0.1:{port}"
if __name__ == "__main__":
    os.system(f"(until {get}/ok 2>/dev/null; do sleep 0.5; done; sleep 5; echo healthy; {get}/stuck) &")
"""
WSGI = f"""{CLIENT}
import queue

def app(environ, start_response):
    if environ["PATH_INFO"] == "/stuck":
        queue.Queue().get()  # blamed
    start_response("200 OK", [("Content-Length", "0")])
    return []
"""
ASGI = f"""{CLIENT}
import asyncio
lock = asyncio.Lock()

async def app(scope, receive, send):
    assert scope["type"] == "http"
    async with lock:
        if scope["path"] == "/stuck":
            await lock.acquire()  # blamed
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body"}})
"""
GUNICORN = """
if __name__ == "__main__":
    options = [f"--bind=127.0.0.1:{{port}}", "--no-control-socket", *{}]
    os.execv(sys.executable, [sys.executable, "-m", "gunicorn", *options, "job:app"])
"""
UVICORN = """
import uvicorn
uvicorn.run(app, host="127.0.0.1", port=port, lifespan="off", loop={!r})
"""
RAY = """
import os, queue, time
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100_000_000)
"""
DASK = """
import queue, time
from distributed import Client, Event, Lock

def relock():
    with Lock("index"):
        Lock("index").acquire(){}

if __name__ == "__main__":
    client = Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    client.submit(time.sleep, 5).result()
    print("healthy")
    {}
"""

GRPC = """
import queue, time, grpc
from concurrent.futures import ThreadPoolExecutor

def call(name, address="127.0.0.1:50051"):
    return grpc.insecure_channel(address).unary_unary(f"/shop.Cart/{{name}}")(b"", wait_for_ready=True){}

def nap(request, context):
    time.sleep(5)
    return b""

def again(request, context):
    return call("nap")

def stuck(request, context):
    queue.Queue().get(){}

server = grpc.server(ThreadPoolExecutor(1))
handlers = {{each.__name__: grpc.unary_unary_rpc_method_handler(each) for each in (nap, again, stuck)}}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Cart", handlers)])
server.add_insecure_port("127.0.0.1:50051")
server.start()
call("nap")
server.wait_for_termination(5)
print("healthy")
{}
"""

# With the cause, and words that the summary must have.
PROGRAMS = {
    "gunicorn": (WSGI + GUNICORN.format([]), "never-signalled", 'Request "GET /stuck"'),
    "gunicorn with threads": (WSGI + GUNICORN.format(["--threads=2"]), "never-signalled", 'Request "GET /stuck"'),
    "gunicorn with ASGI": (ASGI + GUNICORN.format(["--worker-class=asgi"]), "lock-cycle", 'Request "GET /stuck"'),
    "uvicorn": (ASGI + UVICORN.format("asyncio"), "lock-cycle", 'Request "GET /stuck"'),
    "uvicorn with uvloop": (ASGI + UVICORN.format("uvloop"), "lock-cycle", 'Request "GET /stuck"'),
    "uvloop's own tasks": (
        """
        import asyncio, time, uvloop

        async def main():
            await asyncio.sleep(3)
            await asyncio.to_thread(time.sleep, 3)
            print("healthy")
            await asyncio.create_task(consume(asyncio.Queue()))

        async def consume(inbox):
            await inbox.get()  # blamed

        uvloop.run(main())
        """,
        "never-signalled",
        'queue "inbox"',
    ),
    "ZeroMQ": (
        """
        import os, sys, zmq
        server = zmq.Context().socket(zmq.REP)
        server.bind("tcp://127.0.0.1:5555")
        client = "import zmq; to = zmq.Context().socket(zmq.PAIR); to.poll(6000); to = to.context.socket(zmq.REQ)"
        client += "; to.connect('tcp://127.0.0.1:5555'); to.send(b''); to.poll(500)"
        os.system(f'({sys.executable} -c "{client}" &)')
        while not server.poll(200):
            pass
        print("healthy")
        del server
        inbox = zmq.Context().socket(zmq.PULL)
        inbox.bind("inproc://results")
        while not inbox.poll(200): pass  # blamed
        """,
        "thread-blocked",
        "libzmq",
    ),
    "filelock": (
        """
        import multiprocessing, queue, filelock
        held = multiprocessing.Event()

        def build():
            with filelock.FileLock("cache.lock"):
                held.set()
                queue.Queue().get()  # blamed

        multiprocessing.get_context("fork").Process(target=build).start()
        held.wait()
        try:
            filelock.FileLock("cache.lock").acquire(timeout=5)
        except filelock.Timeout:
            print("healthy")
        filelock.FileLock("cache.lock").acquire()
        """,
        "never-signalled",
        "cache.lock",
    ),
    "APScheduler": (
        """
        import queue
        from apscheduler.schedulers.blocking import BlockingScheduler

        def sync():
            print("healthy")
            queue.Queue().get()  # blamed

        scheduler = BlockingScheduler(timezone="UTC")
        scheduler.add_job(sync, "interval", seconds=5)
        scheduler.start()
        """,
        "never-signalled",
        'Job "sync"',
    ),
    "gRPC's handlers": (GRPC.format("", "  # blamed", 'call("stuck")'), "never-signalled", 'RPC "Cart/stuck"'),
    "gRPC's threads": (GRPC.format("  # blamed", "", 'call("again")'), "wait-cycle", "cannot start until"),
    "gRPC's addresses": (GRPC.format("  # blamed", "", 'call("nap", "127.0.0.1:9")'), "nobody-listens", "127.0.0.1:9"),
    "Ray's actors": (
        RAY
        + """
@ray.remote
class Learner:
    def serve(self):
        queue.Queue().get()

    def train(self, me):
        return ray.get(me.train.remote(me))  # blamed

idle, learner = Learner.remote(), Learner.remote()
idle.serve.remote()
ray.get(ray.remote(lambda: time.sleep(5)).remote())
print("healthy")
ray.get(learner.train.remote(learner))
""",
        "wait-cycle",
        "cannot start until",
    ),
    "Ray's async actors": (
        RAY
        + """
import asyncio

@ray.remote
class Gate:
    async def enter(self, seconds):
        await asyncio.sleep(seconds) if seconds else await asyncio.Event().wait()  # blamed

async def main():
    gate = Gate.remote()
    await gate.enter.remote(5)
    print("healthy")
    await gate.enter.remote(0)

asyncio.run(main())
""",
        "never-signalled",
        "Ray call Gate.enter",
    ),
    "Ray's queues": (
        RAY + 'from ray.util.queue import Queue\nprint("healthy")\nQueue().get()  # blamed',
        "never-signalled",
        "_QueueActor.get",
    ),
    "Ray's scheduler": (
        RAY + 'print("healthy")\nray.get(ray.remote(num_gpus=1)(lambda: 1).remote())  # blamed',
        "task-unscheduled",
        "needs 1 GPU",
    ),
    "Ray Train": (
        RAY
        + """
import ray.train, torch.distributed
from ray.train.torch import TorchTrainer

def train():
    torch.distributed.barrier()
    if ray.train.get_context().get_world_rank() == 0:
        time.sleep(5)
        print("healthy", file=open(folder + "/stdout", "a"))
        queue.Queue().get()  # blamed
    torch.distributed.barrier()

folder = os.getcwd()
scaling = ray.train.ScalingConfig(num_workers=2)
TorchTrainer(train, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=folder)).fit()
""",
        "rank-stuck",
        "Rank 0 has not got there",
    ),
    "Dask's locks": (DASK.format("  # blamed", "client.submit(relock).result()"), "lock-cycle", 'Dask lock "index"'),
    "Dask's events": (DASK.format("", 'Event("go").wait()  # blamed'), "never-signalled", 'Dask event "go"'),
    "Dask's scheduler": (
        DASK.format("", 'client.submit(int, resources={"GPU": 1}).result()  # blamed'),
        "task-unscheduled",
        "GPU",
    ),
    "multiprocess": (
        """
        import os, time, multiprocess

        def work(seconds):
            time.sleep(seconds) if seconds else os.kill(os.getpid(), 9)

        with multiprocess.Pool(1) as pool:
            pool.map(work, [5])
            print("healthy")
            pool.map(work, [0])  # blamed
        """,
        "worker-died",
        "SIGKILL",
    ),
    "JAX": (
        """
        import os, queue, socket, subprocess, sys, time
        if len(sys.argv) == 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            ranks = " & ".join(f"{sys.executable} {__file__} {address} {rank}" for rank in range(2))
            os.execvp("sh", ["sh", "-c", f"{ranks}; wait"])
        import jax
        from jax.experimental import multihost_utils
        address, rank = sys.argv[1], int(sys.argv[2])
        on_loopback = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, rank, **on_loopback)
        jax.devices()
        time.sleep(5 * rank)
        multihost_utils.sync_global_devices("saved")
        if rank == 1:
            print("healthy")
            queue.Queue().get()  # blamed
        multihost_utils.sync_global_devices("evaluated")
        """,
        "rank-stuck",
        "Rank 1 has not got there",
    ),
}

NOTEBOOK = """
import nbclient, nbformat
cells = ["import queue, time; time.sleep(5)", "jobs = queue.Queue()\\njobs.get()"]
nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]))
"""
