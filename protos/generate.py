"""Writes the client's stubs from the .proto files here. Run it after changing one: python protos/generate.py

protoc's own Python output registers in protobuf's default pool, where `inference.*` clashes with
tritonclient and KServe, and refuses a runtime older than protoc. So only its descriptors and its type
stubs are kept, and each module loads its descriptor into the package's own pool.
"""

import re
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

SOURCES = Path(__file__).resolve().parent
PACKAGE = "narrowcast_client.protos"
TARGET = SOURCES.parent / "client" / "narrowcast_client" / "protos"


def module_name(proto: str) -> str:
    return proto.removesuffix(".proto") + "_pb2"


def module_text(file: FileDescriptorProto) -> str:
    data = file.SerializeToString(deterministic=True)
    imports = ", ".join(["POOL", *map(module_name, file.dependency)])
    lines = [
        "from google.protobuf.internal import builder as _builder",
        "",
        f"from {PACKAGE} import {imports}",
        "",
        "DESCRIPTOR = POOL.AddSerializedFile(",
        *(f"    {data[start : start + 48]!r}" for start in range(0, len(data), 48)),
        ")",
        "_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())",
    ]
    return "\n".join(lines) + "\n"


def generate() -> dict[str, str]:
    """The text of each generated file, by its name."""
    names = sorted(path.name for path in SOURCES.glob("*.proto"))
    texts = {}
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        options = [f"-I{SOURCES}", f"--pyi_out={scratch}", f"--descriptor_set_out={descriptors}"]
        if protoc.main(["protoc", *options, *names]):
            raise SystemExit("protoc failed")
        for file in FileDescriptorSet.FromString(descriptors.read_bytes()).file:
            module = module_name(file.name)
            header = f"# Generated from protos/{file.name} by protos/generate.py. Do not edit.\n"
            types = Path(scratch, f"{module}.pyi").read_text()
            types = re.sub(r"^import (?=\w+_pb2 )", f"from {PACKAGE} import ", types, flags=re.MULTILINE)
            texts[f"{module}.py"] = header + module_text(file)
            texts[f"{module}.pyi"] = header + "# mypy: ignore-errors\n" + types
    return texts


if __name__ == "__main__":
    for name, text in generate().items():
        (TARGET / name).write_text(text)
