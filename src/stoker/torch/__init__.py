"""`torch.compile(model, backend="stoker")`. PyTorch finds `backend` through an entry point."""

from stoker.torch.compiling import backend

__all__ = ["backend"]
