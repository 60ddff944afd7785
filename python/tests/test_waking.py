"""Who is woken, and what a cancellation reaches, under asyncio and gevent."""

import asyncio
import contextlib

import brokerd
import pytest
from brokerd import _driver, aio
from support import DEADLINE

pytestmark = pytest.mark.usefixtures("daemon")


def test_idle_coroutines_are_not_woken(monkeypatch):
    sleeps, news = [], _driver._Driver.news

    def counted(self, key):
        sleeps.append(asyncio.current_task())
        return news(self, key)

    monkeypatch.setattr(_driver._Driver, "news", counted)

    async def main():
        busy, idle, promise = aio.Queue(), aio.Queue(), brokerd.Promise()
        waits = [idle.get, lambda: aio.get(promise.ref), lambda: aio.call("no", 1, handler_wait=99)]
        tasks = {asyncio.create_task(wait()) for wait in waits * 50}
        for number in range(200):
            await busy.put(number)
            assert await busy.get() == number
            await asyncio.sleep(0)
        assert sum(task in tasks for task in sleeps) == len(tasks)

    asyncio.run(main())


async def in_a_loop(stream, has_read):
    async for _ in stream:
        has_read.set()


async def in_the_body(stream, has_read):
    async for _ in stream:
        has_read.set()
        await asyncio.sleep(3600)


async def by_hand(stream, has_read):
    while True:
        await asyncio.wait_for(anext(stream), 3600)
        has_read.set()


@pytest.mark.parametrize("read", [in_a_loop, in_the_body, by_hand])
def test_cancelling_a_task_cancels_the_stream_that_it_reads(read):
    async def main():
        has_read, has_stopped = asyncio.Event(), asyncio.Event()

        async def endless(_):
            try:
                yield 1
                await asyncio.sleep(3600)
            finally:
                has_stopped.set()

        server = asyncio.create_task(aio.serve("endless", endless))
        stream = aio.stream("endless", None)
        reader = asyncio.create_task(read(stream, has_read))
        await has_read.wait()
        reader.cancel()
        await has_stopped.wait()
        server.cancel()

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


@pytest.mark.parametrize("ending", ["cancelled before a read", "returned after an error"])
def test_a_stream_ends_with_the_task_that_made_it(ending):
    async def main():
        has_begun, has_stopped, kept = asyncio.Event(), asyncio.Event(), []

        async def endless(_):
            try:
                has_begun.set()
                yield 1
                await asyncio.sleep(3600)
            finally:
                has_stopped.set()

        async def handle():
            kept.append(stream := aio.stream("endless", None))
            if ending == "cancelled before a read":
                await has_begun.wait()
                raise asyncio.CancelledError
            with contextlib.suppress(ConnectionError):
                async for _ in stream:
                    raise ConnectionError

        tasks = [asyncio.create_task(it) for it in (aio.serve("endless", endless), handle())]
        await has_stopped.wait()
        tasks[0].cancel()

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_a_single_read_that_times_out_leaves_the_stream_alive():
    async def main():
        may_go_on = asyncio.Event()

        async def slow(_):
            await may_go_on.wait()
            yield "late"

        server = asyncio.create_task(aio.serve("slow", slow))
        stream = aio.stream("slow", None)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.02)
        may_go_on.set()
        assert [response async for response in stream] == ["late"]
        server.cancel()

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


@pytest.fixture
def run_patched(programs):
    pytest.importorskip("gevent")
    preamble = """
        from gevent import monkey; monkey.patch_all()
        import gc, gevent, os, queue, signal, sys, brokerd
    """
    return lambda source, *args: programs.run(preamble + source, *args)


def test_every_wait_lets_other_greenlets_run(run_patched):
    source = """
        later = lambda *call: gevent.spawn_later(0.01, *call)
        q, promise = brokerd.Queue(1), brokerd.Promise()
        later(q.put, "late")
        assert q.get() == "late"
        q.put(1)
        later(q.get)
        q.put(2)
        later(lambda: q.claim().ack())
        q.join()
        later(promise.fulfil, 7)
        assert brokerd.get(promise.ref) == 7

        def count(n):
            for number in range(n):
                gevent.sleep(0.001)
                yield number

        later(brokerd.serve, "count", count)
        stream = brokerd.stream("count", 3)
        assert stream.poll(60) and list(stream) == [0, 1, 2]

        # Enough plain messages to go past the daemon, and many waiting at once.
        consumers = [gevent.spawn(lambda: [q.get() for _ in range(10)]) for _ in range(50)]
        for number in range(500):
            q.put(number)
        assert sorted(sum((it.get() for it in consumers), [])) == list(range(500))

        with gevent.Timeout(0.01, False):
            q.get()
        q.put("kept")
        print(q.get())
    """
    assert run_patched(source) == "kept"


def test_greenlets_run_while_the_daemon_is_stopped(run_patched, daemon):
    source = """
        q, pid = brokerd.Queue(), int(sys.argv[1])
        for wait in [q.qsize, brokerd.Queue, brokerd.connect]:
            os.kill(pid, signal.SIGSTOP)
            gevent.spawn_later(0.05, os.kill, pid, signal.SIGCONT)
            wait()
            gevent.wait()
        os.kill(pid, signal.SIGSTOP)
        try:
            q.get_nowait()
        except queue.Empty:
            print("ended")
    """
    assert run_patched(source, daemon.process.pid) == "ended"


def test_pools_work_under_gevent(run_patched):
    source = """
        def square(number):
            return number * number

        with brokerd.Executor(2) as first, brokerd.Executor(1) as second:
            for pool in [first, second, first]:
                calls = [gevent.spawn(pool.submit(square, n).result) for n in range(5)]
                assert [call.get() for call in calls] == [0, 1, 4, 9, 16]
            assert list(first.map(square, range(3))) == [0, 1, 4]
        with brokerd.Workers(1):
            print(brokerd.get(brokerd.remote(square).remote(7)))
    """
    assert run_patched(source) == "49"


def test_producers_and_detached_actors_work_under_gevent(run_patched):
    source = """
        q = brokerd.Queue()
        with brokerd.Producers(q, [lambda: range(2)], epochs=2, processes=True) as producers:
            producers.join()
        assert q.qsize() == 4

        @brokerd.remote
        class Seven:
            def get(self):
                return 7

        actor = Seven.options(name="seven", lifetime="detached").remote()
        try:
            print(brokerd.get(actor.get.remote()))
        finally:
            brokerd.kill(actor)
    """
    assert run_patched(source) == "7"


def test_a_programs_greenlets_do_not_go_on_in_its_workers(run_patched):
    source = """
        def tick():
            while True:
                seen.add(os.getpid())
                gevent.sleep(0.001)

        def has_ticked():
            gevent.sleep(0.02)
            gevent.subprocess.run(["true"], check=True)
            gevent.socket.getaddrinfo("127.0.0.1", 80)
            gevent.spawn_later(0.001, inherited.put, "still works")
            assert inherited.get() == "still works"
            connection.close()
            return os.getpid() in seen

        seen, inherited, (connection, _) = set(), queue.Queue(), gevent.socket.socketpair()
        gevent.spawn(tick)
        assert has_ticked()
        connection, _ = gevent.socket.socketpair()
        with brokerd.Executor(1) as pool:
            print(pool.submit(has_ticked).result())
            # As a server would start it: after a freeze, and from a handler's greenlet.
            gc.freeze()
            with brokerd.Executor(1) as other:
                print(gevent.spawn(other.submit, has_ticked).get().result())
    """
    assert run_patched(source).split() == ["False", "False"]


def test_a_pools_greenlets_do_not_go_on_in_a_forked_child(run_patched):
    source = """
        from brokerd import _greenlets

        ended, end = os.pipe()
        with brokerd.Executor(1) as pool:
            pool.submit(int).result()
            gevent.idle()
            # As if news had come for the pool just before the fork.
            for driver in _greenlets._drivers[gevent.get_hub()].values():
                for woken in driver._sleepers.values():
                    woken.set()
            if (child := os.fork()) == 0:
                gevent.socket.wait_read(ended)
                gevent.idle()
                os._exit(0)
            print(pool.submit(int, "7").result())
        os.write(end, b".")
        os.waitpid(child, 0)
    """
    assert run_patched(source) == "7"
