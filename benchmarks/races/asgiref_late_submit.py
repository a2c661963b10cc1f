"""asgiref's executor accepts a call just as it stops, and never runs it."""

# faulty: asgiref==3.8.1
# fixed: asgiref==3.9.1

import contextlib
import inspect
import threading
from concurrent.futures import Future

from asgiref.current_thread_executor import CurrentThreadExecutor

executor = CurrentThreadExecutor(*[None for _ in inspect.signature(CurrentThreadExecutor).parameters])
response = Future()


def background_task():
    with contextlib.suppress(RuntimeError):
        executor.submit(int, "3").result()


threading.Thread(target=background_task).start()
threading.Timer(0.05, response.set_result, ["sent"]).start()
executor.run_until_future(response)
