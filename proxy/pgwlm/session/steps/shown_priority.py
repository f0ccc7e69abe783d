"""Telling a client its real priority. The server keeps the one asked for, which a queue may cap."""

from pgwlm.session.request import Batch
from pgwlm.session.steps import labels
from pgwlm.session.steps.asking import Context
from pgwlm.wire import messages
from pgwlm.wire.messages import DATA_ROW, HEADER


def is_in(batch: Batch) -> bool:
    effects = batch.effects
    return effects is not None and (effects.shows_priority or bool(effects.labels.get("priority")))


def announce(context: Context, batch: Batch) -> None:
    """A SET that is capped gets its notice at once, and not with the next statement."""
    if batch.effects is not None and "priority" in batch.effects.labels:
        _priority_instead(context, batch, batch.effects.labels["priority"])


class ShownPriority:
    """Gives SHOW's column the name that the client used, and its row the priority in force."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._was_described = False

    def renamed(self, description: bytes) -> bytes | None:
        renamed = labels.client_column_name(description)
        self._was_described = (renamed or b"").startswith(b"priority\0", HEADER + 2)
        return renamed

    def replaces(self, batch: Batch, data: bytes, at: int) -> bool:
        """Whether the client has been given another row in place of this one."""
        context, effects = self._context, batch.effects
        was_described, self._was_described = self._was_described, False
        if effects is None or not effects.shows_priority or data[at] != DATA_ROW:
            return False
        # Only in a Query does a description surely belong to the row after it.
        if not (was_described if batch.simple else batch.statements == 1 + effects.begins):
            return False
        end = at + 1 + messages.int32_at(data, at + 1)
        asked = effects.labels.get("priority", context.state.client.settings.get("priority", ""))
        if end <= len(data):
            asked = context.decode(messages.row_values(data[at + HEADER : end])[0])
        priority = _priority_instead(context, batch, asked)
        if priority is not None:
            text = f"{priority:g}".encode()
            row = messages.message(b"D", b"\0\1" + len(text).to_bytes(4, "big") + text)
            context.frontend.outbox.say(row)
        return priority is not None


def _priority_instead(context: Context, batch: Batch, asked: str) -> float | None:
    client, pending = context.state.client, {} if batch.effects is None else batch.effects.labels
    settings = {**client.settings, **pending, "priority": asked}
    return context.manager.routing.priority_instead(client, settings)
