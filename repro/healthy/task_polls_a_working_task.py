"""The main task polls for what another task is slowly collecting."""

# repro expect: healthy

import asyncio

pages = []


async def crawl():
    for page in range(16):
        await asyncio.sleep(0.3)
        pages.append(page)


async def main():
    crawler = asyncio.create_task(crawl())
    while len(pages) < 16:
        await asyncio.sleep(0.1)
    await crawler


asyncio.run(main())
