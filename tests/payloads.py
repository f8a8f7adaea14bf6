"""An EthosUBackend payload, read as the backend reads it."""

import struct

from edgequant._backends.ethos_u.payload import EthosUPayload, IoRecord


def parse(payload):
    blocks, position = {}, 0
    while position < len(payload):
        name, length = struct.unpack_from("<16sI", payload, position)
        blocks[name.rstrip(b"\0").decode()] = payload[position + 32 : position + 32 + length]
        position += 32 + length + -length % 16
    sides = (
        tuple(IoRecord(row[:6], *row[6:]) for row in struct.iter_unpack("<9i", blocks[side][4:]))
        for side in ("inputs", "outputs")
    )
    return EthosUPayload(
        blocks["cmd_data"], blocks["weight_data"], *struct.unpack("<I", blocks["scratch_size"]), *sides
    )
