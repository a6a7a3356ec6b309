# Generated from protos/registry.proto by protos/generate.py. Do not edit.
# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Target(_message.Message):
    __slots__ = ("name", "version", "precision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    precision: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., precision: _Optional[str] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("header", "file", "chunk", "sha256")
    class Header(_message.Message):
        __slots__ = ("name", "recipe_json")
        NAME_FIELD_NUMBER: _ClassVar[int]
        RECIPE_JSON_FIELD_NUMBER: _ClassVar[int]
        name: str
        recipe_json: str
        def __init__(self, name: _Optional[str] = ..., recipe_json: _Optional[str] = ...) -> None: ...
    class File(_message.Message):
        __slots__ = ("role", "path", "size")
        class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            MODEL: _ClassVar[UploadRequest.File.Role]
            SAMPLES: _ClassVar[UploadRequest.File.Role]
        MODEL: UploadRequest.File.Role
        SAMPLES: UploadRequest.File.Role
        ROLE_FIELD_NUMBER: _ClassVar[int]
        PATH_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        role: UploadRequest.File.Role
        path: str
        size: int
        def __init__(self, role: _Optional[_Union[UploadRequest.File.Role, str]] = ..., path: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    header: UploadRequest.Header
    file: UploadRequest.File
    chunk: bytes
    sha256: str
    def __init__(self, header: _Optional[_Union[UploadRequest.Header, _Mapping]] = ..., file: _Optional[_Union[UploadRequest.File, _Mapping]] = ..., chunk: _Optional[bytes] = ..., sha256: _Optional[str] = ...) -> None: ...

class UploadReply(_message.Message):
    __slots__ = ("progress", "result")
    class Result(_message.Message):
        __slots__ = ("version", "created", "report_json")
        VERSION_FIELD_NUMBER: _ClassVar[int]
        CREATED_FIELD_NUMBER: _ClassVar[int]
        REPORT_JSON_FIELD_NUMBER: _ClassVar[int]
        version: int
        created: bool
        report_json: str
        def __init__(self, version: _Optional[int] = ..., created: _Optional[bool] = ..., report_json: _Optional[str] = ...) -> None: ...
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    progress: str
    result: UploadReply.Result
    def __init__(self, progress: _Optional[str] = ..., result: _Optional[_Union[UploadReply.Result, _Mapping]] = ...) -> None: ...

class ModelList(_message.Message):
    __slots__ = ("models",)
    class Variant(_message.Message):
        __slots__ = ("precision", "state", "reason", "demoted")
        PRECISION_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        DEMOTED_FIELD_NUMBER: _ClassVar[int]
        precision: str
        state: str
        reason: str
        demoted: bool
        def __init__(self, precision: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., demoted: _Optional[bool] = ...) -> None: ...
    class Version(_message.Message):
        __slots__ = ("version", "default_precision", "variants")
        VERSION_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_PRECISION_FIELD_NUMBER: _ClassVar[int]
        VARIANTS_FIELD_NUMBER: _ClassVar[int]
        version: int
        default_precision: str
        variants: _containers.RepeatedCompositeFieldContainer[ModelList.Variant]
        def __init__(self, version: _Optional[int] = ..., default_precision: _Optional[str] = ..., variants: _Optional[_Iterable[_Union[ModelList.Variant, _Mapping]]] = ...) -> None: ...
    class Model(_message.Message):
        __slots__ = ("name", "default_version", "versions")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_VERSION_FIELD_NUMBER: _ClassVar[int]
        VERSIONS_FIELD_NUMBER: _ClassVar[int]
        name: str
        default_version: int
        versions: _containers.RepeatedCompositeFieldContainer[ModelList.Version]
        def __init__(self, name: _Optional[str] = ..., default_version: _Optional[int] = ..., versions: _Optional[_Iterable[_Union[ModelList.Version, _Mapping]]] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelList.Model]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelList.Model, _Mapping]]] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ("report_json",)
    REPORT_JSON_FIELD_NUMBER: _ClassVar[int]
    report_json: str
    def __init__(self, report_json: _Optional[str] = ...) -> None: ...
