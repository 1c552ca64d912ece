"""Change events in Debezium's JSON envelope, from a file or any iterable.

`feed` takes each message from `messages`, has `envelope` turn it into events, and keeps those in a `spool`. Then
`stream` numbers them by their `positions` in the log. `connect` and `formatting` decode their values.
"""

from dwtools.capture.debezium.feed import DebeziumFeed

__all__ = ["DebeziumFeed"]
