import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from psyolo.errors import UserError
from psyolo.utils.concurrency import batch_items, map_in_threads, prefetch_items
from psyolo.utils.device import divide_torch_threads


def test_map_in_threads_keeps_order_defers_error_and_keeps_default_thread_count():
    def iterate_indices():
        yield from range(9)
        raise UserError("corrupt input")

    def get_thread_count(index):
        time.sleep(0.01 * (index % 2 == 0))
        return index, torch.get_num_threads()

    initial_thread_count, results = torch.get_num_threads(), []
    torch.set_num_threads(4)
    try:
        with pytest.raises(UserError, match="corrupt input"):
            for result in map_in_threads(get_thread_count, iterate_indices(), *divide_torch_threads(2)):
                results.append(result)
                if len(results) == 5:  # the generator is suspended, and both workers have started
                    assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 4
        assert results == [(index, 2) for index in range(9)]
        assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(initial_thread_count)


@pytest.mark.parametrize("error", [UserError("corrupt input"), OSError(), KeyboardInterrupt()])
def test_batching_pipeline_yields_all_items_before_error(error):
    def iterate_indices():
        yield from range(7)
        raise error

    batches, results = batch_items(iterate_indices(), lambda batch: len(batch) == 3), []
    with pytest.raises(type(error)):
        for result in map_in_threads(tuple, prefetch_items(batches), 2):
            results.append(result)
    assert results == [(0, 1, 2), (3, 4, 5), (6,)]
