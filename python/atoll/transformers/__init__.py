"""Atoll for Hugging Face's Trainer."""

from atoll.transformers.diloco import DiLoCo

__all__ = ["DiLoCo"]
