import asyncio
import threading
import time

import pytest

from tests.serving.steps import eventually
from twotower_serving.api import work_queue
from twotower_serving.api.work_queue import LoopQueue, OverloadError, ThreadQueue


def test_a_burst_is_served_in_order_up_to_the_limit_and_the_rest_is_refused(monkeypatch):
    monkeypatch.setattr(work_queue, "_MOST_WAITING", 70)
    queue, made = LoopQueue(), []

    async def bursts():
        for _ in range(2):
            calls = [queue.run(lambda n=n: made.append(n)) for n in range(100)]
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(each) for each in results] == [type(None)] * 71 + [OverloadError] * 29

    asyncio.run(bursts())
    assert (made, queue.waiting) == ([*range(71)] * 2, 0)


@pytest.mark.parametrize(("waiting", "refused"), [(63, False), (64, True)])
def test_a_slow_queue_refuses_only_if_it_is_long(waiting, refused, monkeypatch):
    queue, free = ThreadQueue(1), threading.Event()

    async def arrive_late():
        earlier = asyncio.gather(*(queue.run(free.wait) for _ in range(1 + waiting)))
        await asyncio.sleep(0)
        eventually(lambda: queue.waiting == waiting)
        monkeypatch.setattr(work_queue, "_LONG_WAIT_SECONDS", 0)
        late = asyncio.gather(queue.run(free.wait), return_exceptions=True)
        await asyncio.sleep(0)
        free.set()
        assert all(await earlier)
        return (await late)[0]

    assert isinstance(asyncio.run(arrive_late()), OverloadError) == refused


def test_the_loop_gets_a_turn_between_slow_calls():
    queue, made = LoopQueue(), []

    def slow():
        made.append(time.sleep(work_queue._SLICE_SECONDS * 1.1))

    async def probe_during_a_burst():
        burst = asyncio.gather(*(queue.run(slow) for _ in range(4)))
        while not made:
            await asyncio.sleep(0)
        seen = len(made)
        await burst
        return seen

    assert asyncio.run(probe_during_a_burst()) == 1


def test_a_call_given_up_on_keeps_its_thread_and_one_that_waited_is_never_made():
    queue, free, made = ThreadQueue(1), threading.Event(), []

    async def give_up():
        first = asyncio.create_task(queue.run(free.wait))
        await asyncio.sleep(0)
        eventually(lambda: not queue.waiting)
        for given_up in (first, queue.run(lambda: made.append("waited"))):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(given_up, 0.01)
        free.set()
        await queue.run(lambda: made.append("later"))

    asyncio.run(give_up())
    assert (made, queue.waiting) == (["later"], 0)
