"""Stands in for cuDNN's attention."""

import torch


def build(view, queue, problem):
    described, how = dict(problem.arrays), problem.how
    for name in "qkvo":
        *outer, inner = described[name][1]
        assert inner == 1 and not any(step % 8 for step in outer)

    def run(arrays):
        q, k, v = inputs = [arrays[name].double().requires_grad_() for name in "qkv"]
        with torch.enable_grad(), torch.random.fork_rng():
            torch.manual_seed(arrays["seed"].item() if how.dropout else 0)
            bias = arrays["bias"].double() if "bias" in arrays else None
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, how.dropout, how.causal, scale=how.scale, enable_gqa=True
            )
        if "dO" not in arrays:
            arrays["o"].copy_(out.detach())
            return
        for name, grad in zip(("dQ", "dK", "dV"), torch.autograd.grad(out, inputs, arrays["dO"].double()), strict=True):
            arrays[name].copy_(grad)

    def plan(queue, addresses):
        arrays = {name: view(address, *described[name]) for name, address in addresses.items()}
        with queue.library_call("attention"):
            queue.gpu.enqueue(queue.lane.handle, lambda: run(arrays))

    return plan
