"""Selection of the torch device and of the autocast dtype."""

import torch


def get_default_device() -> str:
    """Return "cuda" if a CUDA device is available, and "cpu" otherwise."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32: emulated bfloat16 is several times slower."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_native else torch.float32


def enable_autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a context manager that computes in `get_autocast_dtype(device)`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and get_autocast_dtype(device) == torch.bfloat16)
