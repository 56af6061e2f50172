"""Models by name, with their weights, preprocessing and class names."""

from knowmat.models.model import LoadedModel, Prepared
from knowmat.models.spec import HUBS, ModelSpec, as_model

__all__ = ["HUBS", "LoadedModel", "ModelSpec", "Prepared", "as_model"]
