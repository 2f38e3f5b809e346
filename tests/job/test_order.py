from dataclasses import replace

import numpy as np

from ipu_kit.job.data.order import Position, RowOrder

ORDER = RowOrder(rows=50, batch=12, seed=3, accumulation=2)


def drawn(order, count, position=None, per_call=1):
    return np.concatenate([rows.indices for rows in order.calls(position or Position(), count, per_call)])


def test_an_epoch_takes_no_row_twice_and_the_next_has_a_new_order():
    first, second = drawn(ORDER, 8).reshape(2, 48)
    assert len(set(first)) == len(set(second)) == 48
    assert list(first) != list(second) != list(drawn(replace(ORDER, seed=4), 4))
    assert list(drawn(replace(ORDER, shuffle=False), 4)) == list(range(48))


def test_a_position_continues_the_same_stream_whatever_the_calls():
    whole = drawn(ORDER, 12)
    for done in range(10):
        position = ORDER.advance(Position(), done)
        assert list(drawn(ORDER, 1, position, per_call=3)) == list(whole[done * 12 : (done + 3) * 12])
        assert ORDER.updates_until(position, epochs=3) == 12 - done


def test_a_position_holds_under_another_batch_size():
    position = ORDER.advance(Position(), 2)
    smaller = replace(ORDER, batch=10)
    assert list(drawn(smaller, 2, position)) == list(drawn(ORDER, 4)[24:44])
    assert smaller.advance(position, 2) == Position(1, 0)


def test_processes_see_what_replicas_would():
    by_replica = drawn(ORDER, 5).reshape(5, 2, 2, 3)  # updates, accumulation, replicas, micro batch
    for rank in range(2):
        own = drawn(replace(ORDER, rank=rank, world_size=2), 5)
        assert list(own) == list(by_replica[:, :, rank].ravel())
