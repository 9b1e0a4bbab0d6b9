"""Iterators that compute their items in background threads, in order and in constant memory.

If an input iterator raises, each of them first yields the results of all earlier items.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


def prefetch_items[Item](items: Iterator[Item], buffer_size: int = 2) -> Generator[Item]:
    """Yield `items`, none of which may be None, while a thread computes the next `buffer_size`."""
    executor = ThreadPoolExecutor(1)
    try:
        pending = deque(executor.submit(next, items, None) for _ in range(buffer_size))
        while (item := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
        if isinstance(items, Generator):  # it may own threads too
            items.close()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    initializer: Callable[[], None] | None = None,
) -> Generator[Result]:
    """Yield `function(item)` in order. Each of `worker_count` threads first calls `initializer`."""
    pending: deque[Future[Result]] = deque()
    executor = ThreadPoolExecutor(worker_count, initializer=initializer)
    try:
        with _defer_error(items) as valid_items:
            for item in valid_items:
                pending.append(executor.submit(function, item))
                if len(pending) > worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def batch_items[Item](items: Iterable[Item], is_full: Callable[[list[Item]], bool]) -> Generator[list[Item]]:
    """Yield consecutive `items` as lists, each as soon as `is_full` accepts it, and then the remainder."""
    batch: list[Item] = []
    with _defer_error(items) as valid_items:
        for item in valid_items:
            batch.append(item)
            if is_full(batch):
                yield batch
                batch = []
        if batch:
            yield batch


@contextmanager
def _defer_error[Item](items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Provide `items` up to their first error or interrupt, and raise that at the end of the block."""
    errors: list[BaseException] = []

    def iterate_items() -> Iterator[Item]:
        try:
            for item in items:  # noqa: UP028  (`yield from` would close the caller's generator)
                yield item
        except (Exception, KeyboardInterrupt) as error:
            errors.append(error)

    yield iterate_items()
    if errors:
        raise errors.pop()
