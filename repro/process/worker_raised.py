"""A spawned worker raises before it sends its result."""

# repro expect: stalled worker-died
# repro says: KeyError

import multiprocessing


def evaluate(results):
    results.put({}["accuracy"])  # blamed


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    context.Process(target=evaluate, args=(results,)).start()
    results.get()
