"""Subscriptions, and the terms and pins of a shared node."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import kvside
from kvside import Event, EventCause, EventKind


def test_a_subscriber_gets_a_snapshot_and_then_the_changes(client, space):
    client.put(space, ["a"], [b"1"])
    client.put(client.namespace("other"), ["hidden"], [b"1"])
    with client.subscribe(space) as subscription:
        events = iter(subscription)
        assert [(each.kind, each.key) for each in islice(events, 3)] == [
            (EventKind.RESET, b""),
            (EventKind.STORED, b"a"),
            (EventKind.SYNCED, b""),
        ]
        assert subscription.read(0) == []
        client.put(space, ["b"], [b"22"], parent="a")
        assert next(events) == Event(EventKind.STORED, EventCause.REQUEST, "test", b"b", b"a", 2)
    with pytest.raises(kvside.ClosedError):
        subscription.read()


def test_closing_the_client_ends_a_read(client):
    subscription = client.subscribe(changes_only=True)
    assert [each.kind for each in subscription.read()] == [EventKind.RESET]
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(subscription.read)
        client.close()
        assert isinstance(reading.exception(), kvside.ClosedError)


def test_terms_and_pins(client, space):
    client.put(space, ["pinned", "brief"], [bytes(64), bytes(64)])
    assert client.pin(space, ["pinned", "absent"]) == 1
    assert [each.key for each in client.entries(space, pinned=True)] == [b"pinned"]
    client.set_quota(space, 1 << 20)
    with pytest.raises(kvside.NoRoomError):
        client.put(space, ["large"], [bytes(2 << 20)])
    client.set_priority(space, "high")
    client.set_weight(space, 250)
    with client.subscribe(space, changes_only=True) as subscription:
        client.set_ttl(space, 1)
        _, expired = islice(subscription, 2)
    assert (expired.kind, expired.cause, expired.key) == (EventKind.REMOVED, EventCause.EXPIRY, b"brief")
    client.set_ttl(space, None)
    assert client.unpin(space, ["pinned"]) == 1
    (row,) = client.report("namespaces")["namespaces"]
    assert [row[each] for each in ("bytes_quota", "ttl_ms", "priority", "bytes_pinned")] == [1 << 20, 0, "high", 0]
    assert row["weight_percent"] == 250
    assert client.report()["expirations"] == 1
    with pytest.raises(kvside.InvalidError, match="above 0"):
        client.set_quota(space, 0)
