# Generated from protos/registry.proto by protos/generate.py. Do not edit.
from google.protobuf.internal import builder as _builder

from narrowcast_client.protos import POOL

DESCRIPTOR = POOL.AddSerializedFile(
    b'\n\x0eregistry.proto\x12\nnarrowcast"T\n\x06Target\x12\x12\n\x04name\x18\x01'
    b' \x01(\tR\x04name\x12\x18\n\x07version\x18\x02 \x01(\x04R\x07version\x12\x1c\n\tprecisio'
    b'n\x18\x03 \x01(\tR\tprecision"\x84\x03\n\rUploadRequest\x12:\n\x06header\x18\x01'
    b' \x01(\x0b2 .narrowcast.UploadRequest.HeaderH\x00R\x06header'
    b'\x124\n\x04file\x18\x02 \x01(\x0b2\x1e.narrowcast.UploadRequest.FileH\x00'
    b'R\x04file\x12\x16\n\x05chunk\x18\x03 \x01(\x0cH\x00R\x05chunk\x12\x18\n\x06sha256\x18\x04 \x01(\tH\x00'
    b'R\x06sha256\x1a=\n\x06Header\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name\x12\x1f\n\x0brecipe'
    b'_json\x18\x02 \x01(\tR\nrecipeJson\x1a\x87\x01\n\x04File\x127\n\x04role\x18\x01 \x01(\x0e2#'
    b'.narrowcast.UploadRequest.File.RoleR\x04role\x12\x12\n\x04pat'
    b'h\x18\x02 \x01(\tR\x04path\x12\x12\n\x04size\x18\x03 \x01(\x04R\x04size"\x1e\n\x04Role\x12\t\n\x05MOD'
    b'EL\x10\x00\x12\x0b\n\x07SAMPLES\x10\x01B\x06\n\x04part"\xcd\x01\n\x0bUploadReply\x12\x1c\n\x08pro'
    b'gress\x18\x01 \x01(\tH\x00R\x08progress\x128\n\x06result\x18\x02 \x01(\x0b2\x1e.narrow'
    b'cast.UploadReply.ResultH\x00R\x06result\x1a]\n\x06Result\x12\x18\n\x07v'
    b'ersion\x18\x01 \x01(\x04R\x07version\x12\x18\n\x07created\x18\x02 \x01(\x08R\x07created\x12'
    b'\x1f\n\x0breport_json\x18\x03 \x01(\tR\nreportJsonB\x07\n\x05event"\xc0\x03\n\tMo'
    b'delList\x123\n\x06models\x18\x01 \x03(\x0b2\x1b.narrowcast.ModelList.M'
    b'odelR\x06models\x1ao\n\x07Variant\x12\x1c\n\tprecision\x18\x01 \x01(\tR\tprec'
    b'ision\x12\x14\n\x05state\x18\x02 \x01(\tR\x05state\x12\x16\n\x06reason\x18\x03 \x01(\tR\x06rea'
    b'son\x12\x18\n\x07demoted\x18\x04 \x01(\x08R\x07demoted\x1a\x8b\x01\n\x07Version\x12\x18\n\x07ver'
    b'sion\x18\x01 \x01(\x04R\x07version\x12+\n\x11default_precision\x18\x02 \x01(\tR\x10'
    b'defaultPrecision\x129\n\x08variants\x18\x03 \x03(\x0b2\x1d.narrowcast.'
    b'ModelList.VariantR\x08variants\x1a\x7f\n\x05Model\x12\x12\n\x04name\x18\x01 \x01'
    b"(\tR\x04name\x12'\n\x0fdefault_version\x18\x02 \x01(\x04R\x0edefaultVersio"
    b'n\x129\n\x08versions\x18\x03 \x03(\x0b2\x1d.narrowcast.ModelList.Versi'
    b'onR\x08versions".\n\x0bReportReply\x12\x1f\n\x0breport_json\x18\x01 \x01(\t'
    b'R\nreportJson2\x89\x03\n\x08Registry\x12@\n\x06Upload\x12\x19.narrowcast'
    b'.UploadRequest\x1a\x17.narrowcast.UploadReply(\x010\x01\x121\n\x04L'
    b'ist\x12\x12.narrowcast.Target\x1a\x15.narrowcast.ModelList\x125'
    b'\n\x06Report\x12\x12.narrowcast.Target\x1a\x17.narrowcast.Report'
    b'Reply\x121\n\x04Load\x12\x12.narrowcast.Target\x1a\x15.narrowcast.M'
    b'odelList\x123\n\x06Unload\x12\x12.narrowcast.Target\x1a\x15.narrowc'
    b'ast.ModelList\x124\n\x07Promote\x12\x12.narrowcast.Target\x1a\x15.n'
    b'arrowcast.ModelList\x123\n\x06Delete\x12\x12.narrowcast.Targe'
    b't\x1a\x15.narrowcast.ModelListb\x06proto3'
)
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
