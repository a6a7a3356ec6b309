"""Rewrites matrix products and convolutions to compute in 8-bit integers."""

from narrowcast.precision.int8.quantizer import Quantizer

__all__ = ["Quantizer"]
