"""A forked child submits to an executor whose threads are gone."""

# repro expect: deadlock left-by-fork
# repro says: fork

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

decoder = ThreadPoolExecutor(1)
decoder.submit(bytes, 8).result()


def load():
    decoder.submit(bytes, 8).result()  # blamed


child = multiprocessing.get_context("fork").Process(target=load)
child.start()
child.join()
