"""Turning the references in a child workflow's arguments into channels, and back."""

from __future__ import annotations

from dataclasses import replace

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import ContinueAsNewInput, ExecuteWorkflowInput

from temporal_threads.channels.channel import Channel
from temporal_threads.channels.remote.channel import RemoteChannel
from temporal_threads.channels.remote.queue import RemoteQueue
from temporal_threads.proto.channels_pb2 import ChannelReference
from temporal_threads.runtime import wire
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.placement import definition_of
from temporal_threads.threads.child.sharing import shared_type
from temporal_threads.threads.tree import LocalTree


class ChannelArguments(Participant):
    """Opens the channels of one run's arguments, and lets it pass them on to its next run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[int, RemoteChannel] = {}

    def open(self, input: ExecuteWorkflowInput) -> ExecuteWorkflowInput:
        """Give ``input`` with a channel for each parameter of a thread that is annotated so."""
        fn = getattr(input.type, "__thread_function__", None)
        if fn is None:
            return input
        definition, args = definition_of(fn), list(input.args)
        for position, name in enumerate(list(definition.signature.parameters)[: len(args)]):
            hint, sent = shared_type(definition.hints.get(name)), args[position]
            if hint is None:
                continue
            if isinstance(sent, RawValue):
                sent = workflow.payload_converter().from_payload(sent.payload)
            if sent is not None and self._run.part(LocalTree).start is None:
                raise TypeError(
                    f"{definition.name}() takes a channel, so it has to be started by spawn()"
                )
            args[position] = None if sent is None else self._channel(sent, hint)
        return replace(input, args=args)

    def _channel(self, sent: object, hint: object) -> RemoteChannel:
        reference = wire.decode(sent, ChannelReference)
        if reference.number not in self._open:
            self._open[reference.number] = RemoteChannel(RemoteQueue(self._run, reference, hint))
        return self._open[reference.number]

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        return replace(request, args=[*map(_for_next_run, request.args)])


def _for_next_run(argument: object) -> object:
    if isinstance(argument, RemoteChannel):
        return wire.encode(argument.remote.reference)
    if isinstance(argument, Channel):
        raise TypeError(
            f"{argument} was made in this run and ends with it, so it cannot be an argument of "
            "continue-as-new: pass its values, and make a new one"
        )
    return argument
