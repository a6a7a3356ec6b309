"""The client of a narrowcast server.

with Client("localhost:8001") as client:
    client.upload("resnet50", "model.onnx", precision=["bf16"], samples="images.npz")
    logits = client.infer("resnet50", {"pixel_values": images})["logits"]
"""

from typing import TYPE_CHECKING, Any

from narrowcast_client.errors import (
    Cancelled,
    ClientError,
    DataLoss,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from narrowcast_client.values import (
    Metadata,
    Model,
    Outputs,
    Progress,
    TensorInfo,
    Tls,
    Uploaded,
    Variant,
    Version,
)

if TYPE_CHECKING:
    from narrowcast_client.client import AsyncClient, Client

__all__ = [
    "AsyncClient",
    "Cancelled",
    "Client",
    "ClientError",
    "DataLoss",
    "DeadlineExceeded",
    "FailedPrecondition",
    "InvalidArgument",
    "Metadata",
    "Model",
    "NotFound",
    "Outputs",
    "PermissionDenied",
    "Progress",
    "ResourceExhausted",
    "TensorInfo",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Uploaded",
    "Variant",
    "Version",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: they load gRPC and numpy, which `narrowcast --help` has no need of.
    if name in ("Client", "AsyncClient"):
        from narrowcast_client import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
