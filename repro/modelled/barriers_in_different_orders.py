"""Replicas park in two batch norm barriers in different orders.

Each replica has two heads with a synchronised batch norm, and the main head's dropout uses state that all replicas
share. A replica that finds the state taken gets on with the other head, so the two never meet. The report's own cause
was never confirmed: this is a hazard that its stacks allow.
"""

# repro expect: deadlock barrier-cycle
# repro says: "head.norm"
# repro says: "aux.norm"
# repro modelled-on: apache/mxnet 19056

import threading

import hangsafe as hs

dropout_state = hs.engine.Lock("dropout state")
head_norm = hs.engine.Barrier(2, "head.norm")
aux_norm = hs.engine.Barrier(2, "aux.norm")


def forward():
    head_norm.join()
    aux_norm.join()
    if dropout_state.acquire(blocking=False):
        head_norm.wait()  # blamed
        dropout_state.release()
        aux_norm.wait()
    else:
        aux_norm.wait()  # blamed
        with dropout_state:
            head_norm.wait()


replicas = [threading.Thread(target=forward, name=f"replica-{number}") for number in range(2)]
for replica in replicas:
    replica.start()
for replica in replicas:
    replica.join()
