"""A lock is held across a wait for an engine op that needs it, unless the op has already run."""

import sys

import hangsafe as hs

FIXED = "--fixed" in sys.argv
workspace = hs.engine.Lock("workspace")
image, features = hs.ones(1, 8), hs.zeros(1, 8)


def detect():
    with workspace:
        features.copy_(image * 2)


hs.engine.push(detect, reads=[image], writes=[features])
for _ in range(200):
    hs.ones(8, 8).sum()
if FIXED:
    features.numpy()
with workspace:
    print(features.numpy().argmax())
