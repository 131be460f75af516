import threading

import pytest

from stt_lib.support.batching import prefetch_map


def test_prefetching_keeps_the_order_and_reads_a_bounded_number_of_values_ahead():
    read_values, first_may_finish = [], threading.Event()

    def generate_values():
        for value in range(100):
            read_values.append(value)
            if value == 8:
                first_may_finish.set()
            yield value

    results = prefetch_map(lambda value: first_may_finish.wait() and 2 * value, generate_values(), 2)
    assert next(results) == 0 and len(read_values) == 9
    assert list(results) == list(range(2, 200, 2))


def test_an_error_in_a_worker_reaches_the_consumer_after_the_earlier_results():
    results = prefetch_map(lambda value: 1 / value, [2, 0, 4], 2)
    assert next(results) == 0.5
    with pytest.raises(ZeroDivisionError):
        next(results)
