"""knowmat's version, and names that several parts of the project must agree on."""

__version__ = "0.1.0"

MANIFEST_NAME = "knowmat.json"
WITNESS_NAME = "operations.safetensors"

# What `KnowledgeMatrix` offers knowmat's other packages. They are no part of the public API.
INTERNAL_MEMBERS = (
    "about", "blocks", "has_background", "inside", "not_germ", "parts", "positions", "replaced",
    "rows_at", "slope", "x",
)  # fmt: skip
