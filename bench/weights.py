"""Files of random weights, in a Llama's shapes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

# A larger tensor repeats its first values, since drawing 16 GB would take minutes.
DRAWN_VALUES = 1 << 20


def projections(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each in a Llama layer."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, config["num_key_value_heads"] * head_size
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def write_random(file: Path, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
    """Safetensors in bfloat16, uniform within ±0.01."""
    random, header, end = np.random.default_rng(seed), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for count in map(math.prod, shapes.values()):
            values = (random.random(min(count, DRAWN_VALUES), np.float32) - 0.5) * 0.02
            drawn = (values.view(np.uint32) >> 16).astype("<u2")
            out.writelines(drawn[: count - first].data for first in range(0, count, DRAWN_VALUES))
