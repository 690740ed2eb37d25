"""The backend of `torch.compile(model, backend="gaia")`."""

from gaia.dialects.errors import FallbackWarning
from gaia.torch.compiler import backend
from gaia.torch.report import Report, recording

__all__ = ["FallbackWarning", "Report", "backend", "recording"]
