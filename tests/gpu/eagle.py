"""A random EAGLE-3 draft in float32, which writes texts in which its own drafts are right."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from reference import GAIN, Reference

CONFIG = Path(__file__).parents[2] / "bench" / "drafts" / "llama-3.1-8b-eagle3" / "config.json"
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
DRAFTS = 3
# Of four layers, the usual choice would read one twice.
TAPS = [1, 2, 3]
# A config that names none has this one, whatever its target's.
ROPE_BASE = 10_000.0

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class Eagle3:
    def __init__(self, reference: Reference, folder: Path) -> None:
        """Also saves the draft in `folder`. It takes the target's sizes, so that small shapes can try out the test."""
        self.target = reference.exact
        config = json.loads(CONFIG.read_text()) | {key: getattr(self.target.config, key) for key in SIZES}
        hidden, inner, heads, kv_heads, vocabulary = (config[key] for key in SIZES)
        rows = min(config["draft_vocab_size"], vocabulary // 2)
        config |= {"draft_vocab_size": rows, "eagle_aux_hidden_state_layer_ids": TAPS}
        (folder / "config.json").write_text(json.dumps(config))
        self.head_size, self.epsilon = hidden // heads, config["rms_norm_eps"]

        matrices = {
            "fc": (hidden, len(TAPS) * hidden),
            "midlayer.self_attn.q_proj": (hidden, 2 * hidden),
            "midlayer.self_attn.k_proj": (kv_heads * self.head_size, 2 * hidden),
            "midlayer.self_attn.v_proj": (kv_heads * self.head_size, 2 * hidden),
            "midlayer.self_attn.o_proj": (hidden, hidden),
            "midlayer.mlp.gate_proj": (inner, hidden),
            "midlayer.mlp.up_proj": (inner, hidden),
            "midlayer.mlp.down_proj": (hidden, inner),
            "lm_head": (rows, hidden),
        }
        norms = ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm")
        torch.manual_seed(1)
        with torch.device(reference.device):
            drawn = {name: torch.randn(shape) * GAIN / shape[1] ** 0.5 for name, shape in matrices.items()}
            drawn |= {name: 1 + 0.1 * torch.randn(hidden) for name in norms}
            self.tokens = torch.randperm(vocabulary)[:rows].sort().values
            offsets = self.tokens - torch.arange(rows)
        stored = {f"{name}.weight": tensor.bfloat16() for name, tensor in drawn.items()}
        save_file(stored | {"d2t": offsets}, folder / "model.safetensors")
        self.weights = {name.split(".")[-2]: tensor.float() for name, tensor in stored.items()}

    def write(self, prompts: list[list[int]], leads: list[list[int]], rope_base: float = ROPE_BASE) -> list[list[int]]:
        """Continues prompts of one length: each lead in turn, followed by the greedy draft that comes after it."""
        fresh, lead_ids = (torch.tensor(rows, device=self.tokens.device) for rows in (prompts, leads))
        target_cache, kept, written = None, None, []
        for lead in lead_ids.split(1, dim=1):
            output = self.target.model(fresh, past_key_values=target_cache, use_cache=True, output_hidden_states=True)
            target_cache = output.past_key_values
            states = self._project("fc", torch.cat([output.hidden_states[layer] for layer in TAPS], -1))
            # A row pairs the target's state with the token that follows it. Only such rows stay in the cache.
            states, kept = self._layer(torch.cat([fresh[:, 1:], lead], 1), states, kept, rope_base)
            span, cache = [lead, self._choose(states)], kept
            for _ in range(1, DRAFTS):
                states, cache = self._layer(span[-1], states[:, -1:], cache, rope_base)
                span.append(self._choose(states))
            fresh = torch.cat(span, 1)
            written.append(fresh)
        return torch.cat(written, 1).tolist()

    def _choose(self, states: torch.Tensor) -> torch.Tensor:
        return self.tokens[self._project("lm_head", self._norm("norm", states[:, -1:])).argmax(-1)]

    def _layer(
        self, ids: torch.Tensor, states: torch.Tensor, cache: KeysAndValues | None, rope_base: float
    ) -> tuple[torch.Tensor, KeysAndValues]:
        embedded = self._norm("input_layernorm", self.target.model.embed_tokens(ids))
        pair = torch.cat([embedded, self._norm("hidden_norm", states)], -1)
        queries, keys, values = (
            self._project(f"{name}_proj", pair).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for name in "qkv"
        )
        past = cache[0].shape[2] if cache else 0
        positions = torch.arange(past + ids.shape[1], device=ids.device)
        queries, keys = (_rotate(heads, positions[past:], rope_base) for heads in (queries, keys))
        if cache:
            keys, values = torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2)
        seen = positions <= positions[past:, None]
        mixed = functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
        states = states + self._project("o_proj", mixed.transpose(1, 2).flatten(2))
        normed = self._norm("post_attention_layernorm", states)
        gated = functional.silu(self._project("gate_proj", normed)) * self._project("up_proj", normed)
        return states + self._project("down_proj", gated), (keys, values)

    def _project(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return functional.linear(values, self.weights[name])

    def _norm(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(values, values.shape[-1:], self.weights[name], self.epsilon)


def _rotate(heads: torch.Tensor, positions: torch.Tensor, base: float) -> torch.Tensor:
    first, second = heads.chunk(2, -1)
    pairs = first.shape[-1]
    angles = positions[:, None] * base ** (-torch.arange(pairs, device=heads.device) / pairs)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)
