"""The protocol's messages. The modules beside this one are written by protos/generate.py."""

from google.protobuf.descriptor_pool import DescriptorPool

# Not protobuf's default pool, where tritonclient and KServe register messages of the same names.
POOL = DescriptorPool()
