"""Client factories to pass to ``--client``."""

import dataclasses
import os

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from temporal_threads import ThreadsPlugin


class Reverse(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"reversed"}, data=each.SerializeToString()[::-1])
            for each in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


async def with_codec(**options):
    converter = dataclasses.replace(DataConverter.default, payload_codec=Reverse())
    return await Client.connect(**options, data_converter=converter)


def with_plugin(**options):
    return Client.connect(**options, plugins=[ThreadsPlugin()])


async def self_contained():
    return await Client.connect(os.environ["FACTORY_ADDRESS"], namespace="other")


def forgetful(**options):
    pass


def broken(**options):
    raise LookupError("no key")
