"""A __str__ that logging calls needs a lock whose holder logs."""

# repro expect: deadlock lock-cycle

import logging
import threading

logging.basicConfig(level=logging.INFO)
state, both_hold = threading.Lock(), threading.Barrier(2)


class Model:
    def __str__(self):
        both_hold.wait()
        with state:  # blamed
            return "model"


def train():
    with state:
        both_hold.wait()
        logging.info("step")  # blamed


threading.Thread(target=train).start()
logging.info("%s", Model())
