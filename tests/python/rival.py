"""ByzFL's rules and attacks, which tests and benchmarks compare with."""

import importlib
import importlib.util
import sys
from types import ModuleType


def byzfl(part: str) -> ModuleType:
    """Skips the package's own __init__, which imports torchvision and plotting libraries."""
    if "byzfl" not in sys.modules:
        spec = importlib.util.find_spec("byzfl")
        if spec is None:
            raise ModuleNotFoundError("ByzFL is missing; run `pip install --no-deps byzfl`")
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"byzfl.{part}")
