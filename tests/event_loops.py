"""Once a browser test has run, Playwright's event loop occupies the main thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor


def in_own_loop(coroutine):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
