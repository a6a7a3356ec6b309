"""Rewrites whole transformer layers into onnxruntime's fused ops, in fp32."""

from narrowcast.precision.fusion.proof import difference
from narrowcast.precision.fusion.rewrite import Fused, fuse
from narrowcast.precision.fusion.unpack import unpack_attention

__all__ = ["Fused", "difference", "fuse", "unpack_attention"]
