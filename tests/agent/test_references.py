import asyncio
import gc
import multiprocessing
import queue
import sys
import threading
import weakref
from concurrent.futures import Future

import pytest

from hangsafe._record.agent.parties import describe_error
from hangsafe._record.agent.references import name_of, within_reach

ready, unrelated = threading.Event(), threading.Event()


def finish():
    ready.set()


class Touchy:
    """Runs code at every look."""

    def __init__(self):
        self.lock = threading.Lock()

    def __getattr__(self, name):
        raise AssertionError(name)

    @property
    def queue(self):
        raise AssertionError("queue")


def test_reach_follows_the_functions_that_code_names():
    def work():
        return sys._getframe(), finish

    reached = within_reach([work()[0]])
    assert id(ready) in reached
    assert id(unrelated) not in reached


def test_reach_forgets_an_address_that_a_new_event_may_get():
    def work(event, other):
        return within_reach([sys._getframe()])

    event, other = type("Ready", (threading.Event,), {})(), Touchy()
    reached, key = work(event, other), id(event)
    assert key in reached and id(other) not in reached and weakref.getweakrefcount(other) == 0
    del event
    gc.collect()
    assert key not in reached


@pytest.mark.parametrize(
    "make",
    [threading.Lock, threading.Semaphore, queue.SimpleQueue, queue.Queue, asyncio.Event, Future, multiprocessing.Queue],
)
def test_reach_has_whatever_can_be_waited_for(make):
    thing = make()
    assert id(thing) in within_reach([sys._getframe()])


def test_an_error_is_told_with_its_file():
    error = FileNotFoundError(2, "No such file or directory", "a.npy")
    assert describe_error(error) == "FileNotFoundError: No such file or directory (a.npy)"


def test_names_come_from_variables_attributes_and_keys_without_running_any_code():
    def use(cache, shards, stats):
        if stats is None:
            return cache.queue, cache.missing, cache.lock
        return sys._getframe()

    things = Touchy(), {"train": threading.Lock()}, threading.Lock()
    frame = use(*things)
    wanted = things[0].lock, things[1]["train"], things[2]
    assert [name_of(each, frame) for each in wanted] == ["cache.lock", "shards['train']", "stats"]
