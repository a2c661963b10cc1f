"""A thread resolves an asyncio future directly, which is noticed only if the loop has yet to fall asleep."""

import asyncio
import sys
import threading

FIXED = "--fixed" in sys.argv


async def main():
    loop = asyncio.get_running_loop()
    loaded = loop.create_future()

    def load():
        if FIXED:
            loop.call_soon_threadsafe(loaded.set_result, 1)
        else:
            loaded.set_result(1)

    threading.Thread(target=load, name="loader").start()
    await asyncio.sleep(0.05)
    await loaded


asyncio.run(main())
