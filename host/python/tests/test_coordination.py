"""Messages, discovery, elections, locks and the store."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import NAME, PATIENCE, command, group, refused, results, start, status, until

import sateen


def listens(job):
    heard, events = [], job.events()
    job.ready()
    Path("listening").touch()
    for event in events:
        match event:
            case sateen.Message(name="good"):
                heard.append(event.values)
                event.acknowledge()
            case sateen.Message(name="bad"):
                event.reject("not today")
            case sateen.Message():
                del event
            case sateen.SecretChanged(name):
                heard.append(job.secret(name))
            case _:
                heard.append(event)
    Path("heard").write_text(repr(heard))


def test_a_container_hears_messages_and_changes_in_order():
    start(group("listeners", listens, trainer=False))
    until("the listener", Path("listening").exists)
    command("send", NAME, "--message", "good", "rate=0.5")
    assert "not today" in command("send", NAME, "--message", "bad", status=1)
    assert "dropped" in command("send", NAME, "--message", "other", status=1)
    Path("value").write_text("hush")
    command("secret", NAME, "key", "--from-file", "value")
    command("send", NAME, "--message", "good")
    command("log-level", NAME, "debug")
    command("stop", NAME)
    heard = [{"rate": "0.5"}, b"hush", {}, sateen.LogLevels("debug", {}), sateen.Stop()]
    assert Path("heard").read_text() == repr(heard)


def test_a_training_loop_can_poll(job):
    events, entry = job.events(), job.store.watch("/a")
    assert (events.wait(0), entry.wait(0), entry.current) == (None, False, None)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(command, "send", NAME, "workers", "--message", "hello")
        message = until("the message", lambda: events.wait(0))
        message.acknowledge()
        sent.result()
    with refused("answered already"):
        message.reject("late")
    job.store.create("/a", "é")
    until("the change", lambda: entry.wait(0))
    assert entry.current == sateen.Entry("é".encode(), 0, False)


def takes_turns(job):
    with job.announce("peers", f"port-{job.instance}"):
        peers = job.discover("peers")
        while len(peers.current) < job.instances:
            peers.wait()
        with job.campaign("chief") as candidacy:
            fence = candidacy.wait_to_lead()
            assert job.leader("chief").current == sateen.Leader("peers", job.instance, fence.number)
            if job.store.get("/count") is None:
                job.store.create("/count", "0", fence=fence)
        for _ in range(20):
            with job.lock("count") as lock:
                count = int(job.store.get("/count").data) + 1
                job.store.set("/count", str(count), fence=lock.fence)
        total = job.store.watch("/count")
        while int(total.current.data) < 20 * job.instances:
            total.wait()
        return peers.current, total.current.version


def test_containers_find_each_other_elect_and_take_turns():
    start(group("peers", takes_turns, 3, trainer=False))
    everyone = [sateen.Endpoint("peers", number, f"port-{number}") for number in range(3)]
    assert results("peers") == [(everyone, 60)] * 3


def test_a_lock_belongs_to_its_thread_and_its_fence_ends_with_it(job):
    with job.lock("lock") as lock, ThreadPoolExecutor(1) as pool:
        with job.lock("lock") as again:
            assert again.fence.number == lock.fence.number
        assert lock.is_held()
        with refused("for the lock `lock`", error=sateen.TimedOutError):
            pool.submit(job.lock, "lock", timeout=0).result()
        with refused("only the thread"):
            pool.submit(lock.release).result()
    assert not lock.is_held()
    with refused("tenure is over", error=sateen.ConflictError):
        job.store.create("/late", fence=lock.fence)
    with ThreadPoolExecutor(1) as pool:
        abandoned = pool.submit(job.lock, "lock").result()
    assert job.lock("lock", PATIENCE).fence.number > abandoned.fence.number > lock.fence.number


def test_resigning_ends_a_wait_to_lead(job):
    first, second = job.campaign("chief"), job.campaign("chief")
    assert first.wait_to_lead(PATIENCE).number == first.leads().number
    assert (second.wait_to_lead(0), second.leads()) == (None, None)
    with ThreadPoolExecutor() as pool, refused("has resigned"):
        waiting = pool.submit(second.wait_to_lead)
        second.resign()
        waiting.result()


def test_the_store_says_why_a_change_does_not_fit(job):
    store = job.store
    store.create("/a")
    assert store.create("/a/b-", ephemeral=True, sequential=True) == "/a/b-0000000000"
    assert (store.children("/a"), store.children("/none")) == (["b-0000000000"], None)
    for change, reason in [
        (lambda: store.create("/a"), "exists"),
        (lambda: store.set("/a", b"", version=4), "version"),
        (lambda: store.delete("/a"), "children"),
        (lambda: store.delete("/none"), "missing"),
    ]:
        try:
            change()
        except sateen.ConflictError as error:
            assert (error.reason, str(error)[0]) == (reason, "/")
        else:
            raise AssertionError(f"no conflict for {reason}")
    with refused("is not a path"):
        store.get("a")
    with refused("bytes or a string"):
        store.set("/a", 7)
    with refused("0 seconds or more"):
        store.watch("/a").wait(float("nan"))


def gives_up(job):
    job.give_up("no data")


def test_a_container_can_give_up():
    start(group("workers", gives_up, trainer=False))
    command("wait", NAME, status=1)
    assert "no data" in status()["reason"]
