"""What DLPack cannot say about a library's tensors. The native module asks before it takes one."""

import sys
from typing import Any

from hotbay._errors import invalid


def _has_memory(tensor: Any) -> bool:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
    reach = (tensor.storage_offset() + last + 1) * tensor.element_size()
    try:
        storage = tensor.untyped_storage()
        return bool(
            storage.device.type != "meta" and storage.data_ptr() and storage.nbytes() >= reach
        )
    except RuntimeError:
        return False


def prepare(name: str, tensor: Any, is_written: bool) -> None:
    """Refuse a tensor whose capsule would mislead, and tell its library of a write."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return
    if tensor.is_neg():
        raise invalid(f"`{name}` is a negated view", "pass its `resolve_neg()`")
    if tensor.numel() and not _has_memory(tensor):
        help = "pass one that holds data; for a compiler's tracing, use `hotbay.torch.custom_op`"
        raise invalid(f"`{name}` has no memory", help)
    if is_written and not tensor.is_inference():
        # Autograd then notices if it has saved the old values.
        torch.autograd.graph.increment_version(tensor)
