# Generated from protos/bulk.proto by protos/generate.py. Do not edit.
from google.protobuf.internal import builder as _builder

from narrowcast_client.protos import POOL

DESCRIPTOR = POOL.AddSerializedFile(
    b'\n\nbulk.proto\x12\nnarrowcast"$\n\x06Bundle\x12\x1a\n\x08messages\x18\x01'
    b' \x03(\x0cR\x08messages2;\n\x04Bulk\x123\n\x05Infer\x12\x12.narrowcast.Bun'
    b'dle\x1a\x12.narrowcast.Bundle(\x010\x01b\x06proto3'
)
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
