"""Who gets a slot, on a real ledger with a clock that the test moves."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_host.scheduler.priority import rank
from runtime_host.serving import admission, ledger
from runtime_host.serving.admission import FORGETTING_MS, PATIENCE_MS, Admission, Scene
from runtime_host.serving.ledger import Entry, Ledger
from runtime_host.spec import LoadError

LEASE = 600_000


class Service:
    def __init__(self, file, capacity=1):
        self.file, self.capacity, self.now, self.replies = file, capacity, 10**12, []
        self.open()

    def open(self):
        self.ledger = Ledger(self.file)
        self.ledger._run("PRAGMA synchronous = OFF")
        self.admission = Admission(self.ledger, LEASE, lambda: self.now)

    def restart(self):
        self.ledger.close()
        self.open()

    def do(self, call, *arguments):
        with self.admission.sitting(Scene({"m": self.capacity}, self.replies)):
            return getattr(self.admission, call)(*arguments)

    def request(self, name, priority=0, execution="e"):
        self.now += 1
        return self.do("request", Entry(execution, name, "m", "agent", priority))

    def poll(self, *names):
        """For each: its place in the queue, or else its state."""
        standings = [self.do("status", "e", name) for name in names]
        return [position or entry.state for entry, position in standings]

    def release(self, name):
        self.do("release", self.ledger.entry("e", name), "COMPLETED")

    def state(self, name):
        """With no sign of life."""
        return self.ledger.entry("e", name).state


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path / "ledger")
    yield service
    service.ledger.close()


def test_position_is_the_rank_and_a_second_of_waiting_is_worth_a_point(service):
    service.request("holder")
    assert [service.request(*each).position for each in (("old", 0), ("urgent", 10), ("twin", 10))] == [1, 1, 2]
    service.now += 20_000
    assert [service.request(*each).position for each in (("late", 19), ("later", 21))] == [4, 3]
    service.release("holder")
    assert service.poll("urgent", "twin", "later", "old", "late") == ["RUNNING", 1, 2, 3, 4]


def test_a_slot_keeps_its_number_and_a_freed_number_is_used_again(service):
    service.capacity = 3
    assert [service.request(name).entry.slot for name in "abcd"] == [0, 1, 2, None]
    service.release("a")
    assert [service.do("status", "e", name).entry.slot for name in "bcd"] == [1, 2, 0]


def test_a_live_id_gets_its_state_and_an_ended_one_starts_afresh(service):
    held, waiting = service.request("a"), service.request("b")
    assert (service.request("a", 5), service.request("b", 5)) == (held, waiting)
    service.release("a")
    assert service.request("a").position == 1


def test_a_dead_holders_slot_goes_to_a_waiter_when_its_lease_ends(service):
    service.request("dead")
    service.now += LEASE - 2
    assert service.request("next").position == 1
    service.now += 1
    assert service.poll("next", "dead") == ["RUNNING", "INTERRUPTED"]


def test_an_ended_lease_that_nobody_wants_can_still_be_renewed(service):
    held = service.request("slow").entry
    service.now += 10 * LEASE
    assert service.poll("slow") == ["RUNNING"] and service.do("renew", held).expires == service.now + LEASE
    assert service.request("next").position == 1


def test_a_holder_that_never_renews_keeps_its_slot_while_its_reply_may_be_running(service):
    service.request("holder")
    service.replies = [("m", service.now + 5)]
    service.request("next")
    for _ in range(5):
        service.now += LEASE
        assert service.poll("next") == [1]
    service.replies, service.now = [], service.now + PATIENCE_MS - 1
    assert service.poll("next") == [1], "it has time to release"
    service.now += 1
    assert service.poll("next", "holder") == ["RUNNING", "INTERRUPTED"]


def test_replies_that_cannot_be_the_holders_keep_no_slot(service):
    began = service.request("dead").entry.acquired
    service.replies, service.now = [("m", began - 1), ("m", began + LEASE), ("other", began + 5)], began + LEASE
    assert service.request("next").entry.state == "RUNNING"


def test_a_silent_waiter_takes_no_slot_and_keeps_its_place(service):
    for name in ("holder", "silent", "first", "second"):
        service.request(name)
    service.now += PATIENCE_MS
    service.poll("first", "second")
    service.release("holder")
    assert service.poll("first", "second", "silent", "second") == ["RUNNING", 1, 1, 2]


def test_a_lease_that_is_never_collected_goes_to_the_next_and_costs_no_place(service):
    for name in ("holder", "silent", "first", "second"):
        service.request(name)
    service.release("holder")
    assert service.poll("first") == [1] and service.state("silent") == "RUNNING"
    service.now += PATIENCE_MS
    assert service.poll("first", "silent", "second") == ["RUNNING", 1, 2]


def test_a_waiter_is_forgotten_after_a_day_of_silence(service):
    service.request("holder"), service.request("silent")
    service.now += FORGETTING_MS - 1
    service.do("survey")
    assert service.state("silent") == "QUEUED"
    service.now += 1
    service.do("survey")
    assert service.state("silent") == "INTERRUPTED" and not service.admission._heard


def test_a_restart_keeps_the_owner_and_gives_holders_time_to_renew(service):
    owner, held = service.ledger.owner, service.request("holder").entry
    service.request("next")
    service.now += 2 * LEASE
    service.restart()
    assert service.poll("next") == [1] and (service.ledger.owner, service.ledger.entry("e", "holder")) == (owner, held)
    service.now += PATIENCE_MS
    assert service.poll("next") == ["RUNNING"]


def test_a_new_capacity_takes_effect_and_cuts_nobody_off(service):
    for name in "abcd":
        service.request(name)
    service.capacity = 3
    service.restart()
    assert service.poll(*"abcd") == ["RUNNING", "RUNNING", "RUNNING", 1]
    service.capacity = 2
    service.release("a")
    assert service.poll(*"bcd") == ["RUNNING", "RUNNING", 1]
    service.release("b")
    assert service.poll("d") == ["RUNNING"]


def test_revoking_an_executions_last_token_frees_what_it_had(service):
    (_, first), (token, second) = (service.do("issue", "e", None, LEASE) for _ in range(2))
    service.request("holder"), service.request("waiter"), service.request("other", execution="f")
    service.do("revoke", first.id)
    assert service.poll("holder", "waiter") == ["RUNNING", 1] and service.do("execution", token) == "e"
    service.do("revoke", second.id)
    assert service.poll("holder", "waiter") == ["INTERRUPTED", "CANCELLED"] and service.do("execution", token) is None
    assert service.do("status", "f", "other").entry.state == "RUNNING"


def test_one_execution_cannot_fill_the_queue_and_the_history_is_bounded(service, monkeypatch):
    monkeypatch.setattr(admission, "MOST_OWN_ENTRIES", 4)
    monkeypatch.setattr(ledger, "HISTORY", 2)
    for name in "abcd":
        service.request(name)
    assert service.request("e") is None
    assert service.request("d").position == 3 and service.request("e", execution="f").position == 4
    for name in "dcb":
        service.do("cancel", "e", name)
    assert service.do("status", "e", "d") is None and service.poll(*"abc") == ["RUNNING", "CANCELLED", "CANCELLED"]


def test_polls_of_a_long_queue_share_a_sort_and_miss_no_change(service, monkeypatch):
    names = [*map(str, range(200))]
    for name in names:
        service.request(name)
    ranked = []
    monkeypatch.setattr(admission, "rank", lambda *terms: ranked.append(terms) or rank(*terms))
    service.now += 50
    assert service.poll(*names[1:]) == [*range(1, 200)] and len(ranked) == 199
    service.do("cancel", "e", "2"), service.release("0")
    assert service.poll("199", "3", "1") == [197, 1, "RUNNING"]


def test_a_call_that_fails_leaves_no_trace(service):
    with pytest.raises(sqlite3.Error), service.admission.sitting(Scene({"m": 1})):
        service.admission.request(Entry("e", "lost", "m", "agent", 0))
        raise sqlite3.OperationalError("disk full")
    assert service.request("a").entry.state == "RUNNING" and service.do("status", "e", "lost") is None


STEPS = st.tuples(
    st.sampled_from(["request", "request", "release", "cancel", "restart"]), st.integers(0, 7), st.integers(-3, 3)
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.lists(STEPS, min_size=20, max_size=40))
def test_clients_that_keep_polling_see_the_protocols_own_policy(tmp_path_factory, capacity, steps):
    service, running, queue = Service(tmp_path_factory.mktemp("policy") / "ledger", capacity), set(), {}
    with closing(service.ledger):
        for step, number, priority in steps:
            name, service.now = str(number), service.now + 700
            if step == "request":
                service.request(name, priority)
                if name not in running:
                    queue.setdefault(name, (priority, service.now))
            elif step == "release" and name in running:
                service.release(name), running.remove(name)
            elif step == "cancel":
                expected = "running" if name in running else "cancelled" if queue.pop(name, None) else "not_found"
                assert service.do("cancel", "e", name) == expected
            elif step == "restart":
                service.restart()
            order = sorted(queue, key=lambda n: (-queue[n][0] - (service.now - queue[n][1]) // 1000, queue[n][1], n))
            while order and len(running) < capacity:
                running.add(order[0]), queue.pop(order.pop(0))
            assert service.poll(*running, *order) == ["RUNNING"] * len(running) + [*range(1, len(order) + 1)]
        service.ledger.close()


def change(file, statement):
    with closing(sqlite3.connect(file)) as database:
        database.execute(statement)


def overwrite(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(b"\xff" * 64)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: change(file, "PRAGMA user_version = 2"), "its version is 2"),
        (lambda file: change(file, "PRAGMA application_id = 7"), "another program's"),
        (lambda file: overwrite(file, 0), "not a database"),
        (lambda file: overwrite(file, 3 * 4096), "damaged|malformed"),
    ],
)
def test_a_ledger_that_cannot_be_trusted_is_reported_and_never_reset(service, spoil, cause):
    service.request("a")
    service.ledger.close()
    spoil(service.file)
    before = service.file.read_bytes()
    with pytest.raises(LoadError, match=cause):
        Ledger(service.file)
    assert service.file.read_bytes() == before


def test_a_ledger_has_one_server(service):
    with pytest.raises(LoadError, match="another server has it"):
        Ledger(service.file)
