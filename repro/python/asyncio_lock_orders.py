"""Two asyncio tasks take two locks in opposite orders."""

# repro expect: stalled lock-cycle

import asyncio


async def move(source, target):
    async with source:
        await asyncio.sleep(0)
        async with target:  # blamed
            pass


async def main():
    cache, disk = asyncio.Lock(), asyncio.Lock()
    await asyncio.gather(move(cache, disk), move(disk, cache))


asyncio.run(main())
