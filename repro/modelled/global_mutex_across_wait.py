"""One mutex guards a shared workspace, and is held across a wait.

Two nets on two threads shared a workspace, and the usual fix is a global mutex. Here one net holds it while it waits
for features that the other net has yet to compute.
"""

# repro expect: deadlock lock-cycle
# repro says: "workspace"
# repro modelled-on: NVIDIA/caffe 0.17

import hangsafe as hs

workspace = hs.engine.Lock("workspace")
image, features = hs.ones(1, 8), hs.zeros(1, 8)


def run_detector():
    with workspace:  # blamed
        features.copy_(image * 2)


def run_classifier():
    with workspace:
        hs.engine.push(run_detector, reads=[image], writes=[features])
        return features.numpy().argmax()  # blamed


run_classifier()
