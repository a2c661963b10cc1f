"""A blocking wrapper hands a coroutine to the loop that it is blocking, as in crewAI 6742."""

# repro expect: stalled never-signalled

import asyncio


def look_up() -> None:
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), asyncio.get_running_loop()).result()  # blamed


async def main() -> None:
    look_up()


asyncio.run(main())
