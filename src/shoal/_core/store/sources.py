"""Chooses the node from which a blob is pulled.

That is the node which has the original, unless it is a relayed one, such as a laptop. Its link is
often slow, so it names the first agent that asks as the blob's *source*. That one pulls the blob
from it, and the others pull it from the source. Their copies still belong to the relayed node.
"""

import itertools
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.protocol.addresses import host_port_of, is_relayed
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    BlobLocation,
    Block,
    ChooseSource,
    PinBlobs,
    PinFailure,
    PinFailureReason,
    UnpinBlob,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.store.storage import Storage, WhenPulled


class _Pull(NamedTuple):
    original: BlobLocation
    block: Block
    then: WhenPulled


class Sources:
    """Stands between a catalog and its storage's `pull`."""

    def __init__(
        self, address: str, outbox: Outbox, questions: Questions, storage: Storage
    ) -> None:
        self._address = address
        self._outbox = outbox
        self._questions = questions
        self._storage = storage
        self._pin_numbers = itertools.count()

    def pull(self, original: BlobLocation, block: Block, then: WhenPulled) -> None:
        if is_relayed(host_port_of(original.agent)) and not is_relayed(host_port_of(self._address)):
            self._ask_for_source(_Pull(original, block, then), failed="")
        else:
            self._storage.pull(original, block, then)

    def _ask_for_source(self, pull: _Pull, failed: str) -> None:
        question = ChooseSource(pull.original.key, failed)
        self._questions.ask(pull.original.agent, question, partial(self._on_chosen, pull))

    def _on_chosen(self, pull: _Pull, choice: PendingReply[str]) -> None:
        if not choice.answered:
            pull.then(PinFailure(PinFailureReason.GONE))
        elif choice.reply == self._address:
            self._storage.pull(*pull)
        else:  # The source answers once it has the blob. If it has evicted it, it pulls it again.
            pin = b"%d" % next(self._pin_numbers)
            question = PinBlobs([(pin, pull.original)])
            self._questions.ask(choice.reply, question, partial(self._on_pinned, pull, pin))

    def _on_pinned(
        self, pull: _Pull, pin: bytes, pinning: PendingReply[list[Block | PinFailure]]
    ) -> None:
        source = pinning.peer

        def on_pulled(problem: PinFailure | None) -> None:
            self._outbox[source].append(UnpinBlob(pin))
            if problem is None:
                pull.then(None)
            else:
                self._ask_for_source(pull, failed=source)

        if not pinning.answered:
            self._ask_for_source(pull, failed=source)
        elif isinstance(result := pinning.reply[0], PinFailure):
            on_pulled(result)
        else:
            self._storage.pull(replace(pull.original, agent=source), pull.block, on_pulled)
