import asyncio
import threading
import time

import pytest

from twotower_serving.api import work_queue
from twotower_serving.api.work_queue import OverloadError, WorkQueue


@pytest.mark.parametrize("threads", [0, 1])
def test_a_burst_is_served_in_order_up_to_the_limit_and_the_rest_is_refused(threads, monkeypatch):
    monkeypatch.setattr(work_queue, "_MOST_WAITING", 70)
    queue, made = WorkQueue(threads), []

    async def bursts():
        for _ in range(2):
            calls = [queue.run(lambda n=n: made.append(n)) for n in range(100)]
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(each) for each in results] == [type(None)] * 71 + [OverloadError] * 29

    asyncio.run(bursts())
    assert (made, queue.waiting) == ([*range(71)] * 2, 0)


@pytest.mark.parametrize(("waiting", "refused"), [(63, False), (64, True)])
def test_a_slow_queue_refuses_only_if_it_is_long(waiting, refused, monkeypatch):
    monkeypatch.setattr(work_queue, "_LONG_WAIT_SECONDS", 0.01)
    queue, free = WorkQueue(1), threading.Event()

    async def arrive_late():
        earlier = asyncio.gather(*(queue.run(free.wait) for _ in range(1 + waiting)))
        await asyncio.sleep(0)
        time.sleep(0.02)
        late = asyncio.gather(queue.run(free.wait), return_exceptions=True)
        await asyncio.sleep(0)
        free.set()
        assert all(await earlier)
        return (await late)[0]

    assert isinstance(asyncio.run(arrive_late()), OverloadError) == refused


def test_the_loop_gets_a_turn_between_calls():
    queue, made = WorkQueue(0), []

    async def probe_during_a_burst():
        burst = asyncio.gather(*(queue.run(lambda: made.append(1)) for _ in range(50)))
        while not made:
            await asyncio.sleep(0)
        seen = len(made)
        await burst
        return seen

    assert asyncio.run(probe_during_a_burst()) == 1


def test_a_call_given_up_on_keeps_its_thread_and_one_that_waited_is_never_made():
    queue, free, made = WorkQueue(1), threading.Event(), []

    async def give_up():
        for call in (free.wait, lambda: made.append("waited")):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(queue.run(call), 0.01)
        free.set()
        await queue.run(lambda: made.append("later"))

    asyncio.run(give_up())
    assert (made, queue.waiting) == (["later"], 0)
