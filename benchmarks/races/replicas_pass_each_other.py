"""A replica that finds the shared dropout state taken does its other head first, and parks in the other barrier."""

import sys
import threading

import hangsafe as hs

FIXED = "--fixed" in sys.argv
dropout_state = hs.engine.Lock("dropout state")
head_norm, aux_norm = hs.engine.Barrier(2, "head.norm"), hs.engine.Barrier(2, "aux.norm")
draws = []


def forward():
    head_norm.join()
    aux_norm.join()
    if dropout_state.acquire(blocking=FIXED):
        draws.append(len(draws))
        dropout_state.release()
        head_norm.wait()
        aux_norm.wait()
    else:
        aux_norm.wait()
        head_norm.wait()


replicas = [threading.Thread(target=forward, name=f"replica-{number}") for number in range(2)]
for replica in replicas:
    replica.start()
for replica in replicas:
    replica.join()
