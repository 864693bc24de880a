"""Order-preserving `map` over a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Threaded `map` that prefetches a few results. Unlike `map_threaded`, it consumes `items` lazily."""
    thread_count = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[U]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def map_threaded[T, U](function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """Threaded `map` on every core, with a bounded number of buffered results."""
    thread_count, chunk_size = min(os.cpu_count() or 1, 32), 16
    block_size = 8 * thread_count * chunk_size
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(items), block_size):
            block = items[start : start + block_size]
            chunks = [block[i : i + chunk_size] for i in range(0, len(block), chunk_size)]
            for results in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
                yield from results
