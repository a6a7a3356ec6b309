"""An inference server that lowers a model's precision and measures that the answers hold."""

import os
from typing import TYPE_CHECKING, Any

# The runtimes read these once, at import, and report usage by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
__all__ = ["convert"]

if TYPE_CHECKING:
    from narrowcast.precision.offline import convert


def __getattr__(name: str) -> Any:
    # Imported on first use: the converter loads the runtimes, which most commands never need.
    if name == "convert":
        from narrowcast.precision.offline import convert

        return convert
    raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
