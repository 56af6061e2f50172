"""How long a text a Hugging Face model can take."""

import re
import sys
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from knowmat.core.errors import TooLarge

_TABLE = re.compile(r"(position_embeddings|embed_positions|wpe)$")


def position_limit(network: Any, side: Literal["encoder", "decoder"] = "encoder") -> int:
    """How many tokens the model, or that side of an encoder-decoder, has positions for."""
    config = getattr(network, "config", None)
    config = getattr(config, side, None) or getattr(config, "text_config", None) or config
    keys = ["max_position_embeddings", "max_seq_len", f"max_{side}_position_embeddings"]
    keys += ["max_target_positions", "max_text_positions"] if side == "decoder" else []
    limits = [getattr(config, key, None) for key in keys]
    for name, table in network.named_modules():
        # RoBERTa and its like number their positions from the one after the pad's.
        pad = getattr(table, "padding_idx", None)
        if name.endswith("position_embeddings") and pad is not None:
            limits.append(len(table.weight) - pad - 1)
    return min([sys.maxsize, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def check_lengths(network: Any, inputs: Any) -> None:
    """Refuse token ids that a Hugging Face model has too few positions for."""
    is_theirs = type(network).__module__.startswith(("transformers.", "peft."))
    if not is_theirs or not isinstance(network, nn.Module):
        return  # A user's own module may cut a long text itself.
    ids: Any = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    ids = ids[0] if isinstance(ids, tuple) and ids else ids
    # Rotary and relative positions go on past the configured length. A table does not.
    has_table = any(_TABLE.search(n) and hasattr(m, "weight") for n, m in network.named_modules())
    is_text = isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()
    if has_table and is_text and ids.shape[1] > (limit := position_limit(network)):
        raise TooLarge(
            f"The input has {ids.shape[1]:,} tokens, and the limit for this model is {limit:,}. "
            f"Shorten it, as with truncation=True, max_length={limit}."
        )
