"""knowmat's version, and the file that marks a folder of its results."""

__version__ = "0.1.0"

MANIFEST_NAME = "knowmat.json"
WITNESS_NAME = "operations.safetensors"
