"""Healthy jobs for a real GPU: `python gpu_jobs.py NAME`. Each prints numbers that recording must not change."""

import os
import sys
import threading
import time

os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1")
if "RANK" in os.environ:  # two ranks on one card, as if on two hosts
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")


def result(*values):
    os.write(1, f"result {os.environ.get('RANK', '')} {values}\n".encode())


def recorded(kind):
    """This process's nodes of that kind, once the recorder has caught up. Nothing when it is not watched."""
    if "hangsafe._native" not in sys.modules:
        return []
    time.sleep(0.3)
    return [node for node in sys.modules["hangsafe._native"].snapshot()["nodes"] if node["kind"] == kind]


def finished_launches():
    return sum(node["progress"] for node in recorded("cuda"))


def training(wrap=lambda model: model):
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.GELU(), nn.Flatten(), nn.Linear(32 * 14 * 14, 10)
    model = wrap(nn.Sequential(*layers).cuda())
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.001), torch.randn(64, 8, 16, 16, device="cuda")

    def step():
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return torch, step


def eager():
    _, step = training()
    result([step().item() for _ in range(300)][::50])


def compiled():
    import torch

    _, step = training(lambda model: torch.compile(model, mode="reduce-overhead"))
    result([round(step().item(), 4) for _ in range(30)][::5])


def captured():
    torch, step = training()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(), step()
    with torch.cuda.graph(graph, stream=side):
        time.sleep(0.3)  # long enough for the recorder's own threads to break the capture, if they could
        loss = step()
    result([(graph.replay(), loss.item())[1] for _ in range(300)][::50])


def profiled():
    """The profiler sees the same kernels, and the recorder sees each of them, those of NVIDIA's libraries too."""
    torch, step = training()
    x = torch.randn(2, 8, 512, 64, device="cuda", dtype=torch.bfloat16)
    square = torch.randn(2048, 2048, device="cuda")

    def work():
        step(), torch.fft.fft(square), square @ square, square.bfloat16() @ square.bfloat16(), torch.linalg.inv(square)
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.cuda.synchronize()

    work()
    before = finished_launches()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    kernels = sum(not event.name.startswith(("Memcpy", "Memset")) for event in events)
    result(kernels, finished_launches() - before or kernels)


def fsdp():
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    _, step = training(lambda model: (fully_shard(model[0]), fully_shard(model[4]), fully_shard(model))[-1])
    losses = [step().item() for _ in range(20)][::4]
    # PyTorch's calls are recorded once: the communicator's own world has none of them.
    result(losses, [node["name"] for node in recorded("collective") if int(node["detail"].split()[1]) >= 10**6])
    dist.destroy_process_group()


def graphs_and_pairs():
    """Replayed collectives, with one rank late by more than a stall, between every other kind of call."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    x, received, graph = (
        torch.full((64,), rank + 1.0, device="cuda"),
        torch.zeros(64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    dist.all_reduce(x)
    with torch.cuda.graph(graph):
        dist.all_reduce(x, dist.ReduceOp.AVG)
    for number in range(12):
        end = time.monotonic() + 4.5 * (rank == 1 and number == 6)
        while time.monotonic() < end:
            sum(range(100_000))
        graph.replay()
        pair = [dist.P2POp(dist.isend, x + rank, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        [work.wait() for work in dist.batch_isend_irecv(pair)]
        dist.all_to_all_single(x, received)
        x.sum().item()
    result(x.sum().item())
    graph.reset()
    dist.destroy_process_group()


def double_in_place(inbox, outbox):
    import torch

    x, ready = inbox.get()
    ready.wait()
    x.mul_(2), torch.cuda.synchronize()
    del x, ready
    outbox.put(None)


def other_processes():
    """Memory and an event that a spawned process shares, and loader workers that are forked after CUDA's start."""
    import torch

    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    (child := context.Process(target=double_in_place, args=(inbox, outbox))).start()
    x, ready = torch.zeros(8, device="cuda"), torch.cuda.Event(interprocess=True)
    for batch in torch.utils.data.DataLoader(torch.arange(64.0), 8, num_workers=2, pin_memory=True):
        x += batch.cuda(non_blocking=True)
    ready.record()
    inbox.put((x, ready)), outbox.get(), child.join()
    result(x.tolist())


def straggle():
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    x = torch.zeros(4, device="cuda")
    for _ in range(12):
        time.sleep(0.5 * rank)
        dist.all_reduce(x)
        x.tolist()
    result("done")
    time.sleep(30)


def jax_ranks():
    import jax

    address = f"127.0.0.1:{os.environ['JAX_PORT']}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, local_device_ids=[0], **options)
    step = jax.pmap(lambda x: jax.lax.pmean(jax.numpy.tanh(x @ x) + x, "ranks"), axis_name="ranks")
    x = jax.random.normal(jax.random.key(rank), (1, 128, 128)) / 16
    for number in range(20):
        # One rank is late by more than a stall, and at work.
        end = time.monotonic() + 5 * (rank == 1 and number == 10)
        while time.monotonic() < end:
            sum(range(100_000))
        x = step(x).block_until_ready()
    result(round(float(abs(x).mean()), 1))


def generate():
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4)).cuda().eval()
    prompt = torch.arange(8, device="cuda")[None]
    result([model.generate(prompt + turn, max_new_tokens=40, do_sample=True).sum().item() for turn in range(3)])


def cupy_streams():
    """Threads, short-lived streams and host functions."""
    import cupy

    sums, called = {}, []

    def work(number):
        x = cupy.arange(1 << 16, dtype="float64")
        cupy.cuda.Device().synchronize()
        for _ in range(100):
            with cupy.cuda.Stream(non_blocking=number % 2) as stream:
                x = cupy.sqrt(x + number)
                stream.launch_host_func(called.append, number)
                stream.synchronize()
        with cupy.cuda.Stream.ptds:
            sums[number] = float(x.sum())

    work(4)  # CuPy loads a kernel with the GIL held, which would deadlock with another thread's host function
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    result(sorted(sums.items()), len(called))


def kernels_that_meet():
    """Two kernels that must run at once, with all streams on one hardware queue. A marker must not come between."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    import cupy

    source = """extern "C" __global__ void meet(int* arrived, int wanted, int* met) {
      atomicAdd(arrived, 1);
      for (long long start = clock64(); *(volatile int*)arrived < wanted && clock64() - start < 2000000000;) {}
      atomicAdd(met, *(volatile int*)arrived >= wanted);
    }"""
    meet, counts = cupy.RawKernel(source, "meet"), cupy.zeros(2, "int32")
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for wanted in range(2, 12, 2):
        for stream in streams:
            meet((1,), (1,), (counts[:1], wanted, counts[1:]), stream=stream)
        time.sleep(0.1)
    cupy.cuda.Device().synchronize()
    result(counts.tolist())


def device_reset():
    import ctypes

    import cupy

    driver, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    code = cupy.cuda.compiler.compile_using_nvrtc('extern "C" __global__ void add(int* x) { ++*x; }')[0]
    driver.cuInit(0)
    for _ in range(3):
        module, add, value = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)
        (
            driver.cuModuleLoadData(ctypes.byref(module), code),
            driver.cuModuleGetFunction(ctypes.byref(add), module, b"add"),
        )
        driver.cuMemAlloc_v2(ctypes.byref(memory), 4), driver.cuMemsetD8_v2(memory, 0, 4)
        for turn in range(50):
            driver.cuLaunchKernel(add, 1, 1, 1, 1, 1, 1, 0, None, ctypes.byref(ctypes.pointer(memory)), None)
            if turn == 40:
                result(driver.cuMemcpyDtoH_v2(ctypes.byref(value), memory, 4), value.value)
        driver.cuDevicePrimaryCtxReset_v2(0)
        time.sleep(0.2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("recorded", finished_launches() > 0 or sys.argv[1] == "device_reset")
