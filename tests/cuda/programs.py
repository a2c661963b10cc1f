"""Seeded random programs of the ops that fuse, with views, second readers, writes in place and gradients."""

import random

import numpy as np

import hangsafe as hs
from hangsafe.nn import functional as F

SHAPES = [(4, 6, 16), (3, 8, 12), (2, 5, 7), (40, 3, 8), (2, 2, 200), (2, 4, 3, 8), (130, 24)]
UNARY = [hs.tanh, hs.sigmoid, hs.sin, hs.neg, F.silu, F.gelu, F.softplus, hs.clone, lambda x: (x * x + 1).rsqrt()]
BINARY = [hs.add, hs.sub, hs.mul, lambda a, b: a / (b * b + 1), lambda a, b: a * 0.7 + b.cos()]


class Program:
    """Each call makes the same choices. Every op is smooth, so that rounding moves no result far."""

    def __init__(self, seed, length=14):
        self.seed, self.length = seed, length
        self.shape = SHAPES[seed % len(SHAPES)]
        self.has_gradients = seed % 3 != 0
        self.narrow = (None, None, hs.bfloat16, hs.float16, hs.float64)[seed % 5]

    def inputs(self, turn):
        rng = np.random.default_rng([self.seed, turn])
        return [hs.tensor(rng.standard_normal(self.shape, np.float32), device="cuda") for _ in range(3)]

    def __call__(self, *inputs):
        self.random = random.Random(self.seed)
        leaves = [x.clone().requires_grad_() if self.has_gradients else x for x in inputs]
        self.pool = [x * 1 for x in leaves] if self.has_gradients else list(leaves)
        moves = [self.unary, self.binary, self.binary, self.view, self.view, self.reduce, self.join, self.compose]
        moves += [self.read, self.cast, self.write] + [self.write] * (not self.has_gradients)
        for _ in range(self.length):
            self.pool.append(self.random.choice(moves)(self.pick()))
            if len(self.pool) > 4:
                del self.pool[self.random.randrange(4)]
        results, self.pool = self.pool, None
        if self.has_gradients:
            sum(x.float().sin().sum() for x in results).backward()
            results += [x.grad for x in leaves if x.grad is not None]
        return [x.detach() for x in results] + list(inputs)

    def pick(self):
        return self.random.choice([*self.pool, self.pool[-1], self.pool[-1]])

    def axis(self, x):
        return self.random.choice([*range(x.ndim), x.ndim - 1])

    def partner(self, x):
        """Something that broadcasts to `x`."""
        other = self.random.choice([each for each in self.pool if each.numel() == x.numel()] or [x]).reshape(x.shape)
        return other.narrow(self.axis(x), 0, 1) if self.random.random() < 0.4 else other

    def part(self, x):
        axis = self.axis(x)
        start = self.random.choice([0, min(1, x.shape[axis] - 1), x.shape[axis] // 2])
        stop = self.random.choice([x.shape[axis], max(x.shape[axis] // 2, start + 1)])
        return (*[slice(None)] * axis, slice(start, stop, self.random.choice([1, 1, 2, 3])))

    def unary(self, x):
        return self.random.choice(UNARY)(x)

    def binary(self, x):
        return self.random.choice(BINARY)(*self.random.sample([x, self.partner(x)], 2))

    def view(self, x):
        kind, axis = self.random.randrange(4), self.axis(x)
        if kind == 0:
            return x.transpose(axis, self.axis(x))
        if kind == 1 and x.ndim > 2:
            return x.flatten(min(axis, x.ndim - 2), min(axis, x.ndim - 2) + 1)
        if kind == 2 and x.shape[axis] % 2 == 0:
            return x.unflatten(axis, self.random.choice([(2, -1), (-1, 2)]))
        return x[self.part(x)]

    def reduce(self, x):
        axes = tuple({self.axis(x), self.axis(x)} if self.random.random() < 0.4 else [self.axis(x)])
        kinds = [hs.mean, hs.mean, hs.logsumexp] + [hs.amax, hs.amin] * (not self.has_gradients)
        total = self.random.choice(kinds)(x, axes, True)
        return self.random.choice([total, x - total, x * total.tanh()])

    def join(self, x):
        axis, kind = self.axis(x), self.random.randrange(3)
        if kind == 0 and x.ndim < 5 and x.numel() < 4000:
            return hs.stack([x, self.unary(x)], axis + 1).flatten(axis, axis + 1)
        parts = x.chunk(self.random.choice([2, 3]), axis)
        return hs.cat([self.unary(part) for part in reversed(parts)], axis)

    def compose(self, x):
        weight = self.partner(x).reshape(-1, 1)[:1, 0].expand(x.shape[-1])
        return self.random.choice(
            [lambda: x.softmax(self.axis(x)), lambda: F.layer_norm(x, x.shape[-1:], weight, weight, eps=0.1)]
        )()

    def read(self, x):
        """Through an op that does not fuse."""
        return x.flip(self.axis(x))

    def cast(self, x):
        return x.to(self.narrow if self.narrow and x.dtype is hs.float32 else hs.float32)

    def write(self, x):
        value = self.partner(x).tanh().to(x.dtype)
        x = x + 0 if self.has_gradients else x  # which nothing has saved
        kind, part = self.random.randrange(4), self.part(x)
        if kind == 0:
            x += value
        elif kind == 1:
            x[part] = 0.25
        elif kind == 2:
            x[part] = value.expand(x.shape)[part]
        else:
            x[part] *= 0.5
        return x
