"""What `--quantization` and `--kv-cache-dtype fp8` are documented to round, done to a reference."""

import copy
from typing import Any

import torch

from reference import Reference

LARGEST_FP8 = 448.0
INT4_GROUP = 128
# On Hopper, FP8 weights have their inputs rounded too in a step of more tokens than this.
MOST_EXACT_TOKENS = 64


def _divide(values: torch.Tensor, by: float) -> torch.Tensor:
    """On a GPU, PyTorch would multiply by a number's reciprocal. That moves ties, of which bfloat16 has many."""
    return values / torch.full_like(values, by)


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).to(values.dtype)


def _fp8_weights(weights: torch.Tensor) -> torch.Tensor:
    needed = weights.abs().amax(1, keepdim=True).double() / LARGEST_FP8
    scales = needed.log2().ceil().exp2().float()
    return _e4m3(weights / scales) * scales


def _int4_weights(weights: torch.Tensor) -> torch.Tensor:
    groups = weights.unflatten(1, (-1, INT4_GROUP))
    least, greatest = groups.aminmax(dim=2, keepdim=True)
    steps = _divide(greatest - least, 15)
    return (least + steps * ((groups - least) / steps).round()).flatten(1)


class _Fp8Cache:
    """Stands in for a cache of `transformers`, which is given keys after rope. Without scales, each is 1."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return _e4m3(keys), _e4m3(values)


class Rounded(Reference):
    """Both models have rounded weights. Only the one in bfloat16 also rounds inputs, keys and values."""

    def __init__(self, plain: Reference, weights: str, has_fp8_cache: bool) -> None:
        vars(self).update(vars(plain), exact=copy.deepcopy(plain.exact), narrow=copy.deepcopy(plain.narrow))
        assert not plain.exact.config.tie_word_embeddings, "an embedding that is the head would be rounded too"
        is_hopper = self.device != "cpu" and torch.cuda.get_device_capability(self.device)[0] == 9
        self.rounds_inputs = weights == "fp8" and is_hopper
        self.has_fp8_cache = has_fp8_cache
        self.positions_in_large_steps: int | None = 0

        # These are the projections and the head, and not the embedding.
        for name, module in self.narrow.named_modules():
            if isinstance(module, torch.nn.Linear):
                exact = self.exact.get_submodule(name).weight
                exact.copy_({"fp8": _fp8_weights, "int4": _int4_weights}[weights](exact))
                module.weight.copy_(exact)
                if self.rounds_inputs:
                    module.register_forward_pre_hook(self._round_input)
        for layer in self.narrow.model.layers if has_fp8_cache else []:
            layer.self_attn.register_forward_pre_hook(
                lambda _, inputs, named: (inputs, named | {"past_key_values": _Fp8Cache()}), with_kwargs=True
            )

    def follow(self, batch: int, longest_prompt: int) -> None:
        """Rounds the inputs that Flotilla does when it is sent so many prompts at once."""
        if batch > MOST_EXACT_TOKENS:
            self.positions_in_large_steps = None
        elif batch * longest_prompt > MOST_EXACT_TOKENS:
            assert batch == 1, "which prompts share a step is a matter of timing"
            self.positions_in_large_steps = longest_prompt
        else:
            self.positions_in_large_steps = 0
        self.has_fp8_noise = self.has_fp8_cache or (self.rounds_inputs and self.positions_in_large_steps != 0)

    def _round_input(self, module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
        count = self.positions_in_large_steps
        # The head takes only the rows that are sampled.
        if count == 0 or (module is self.narrow.lm_head and count is not None):
            return None
        values = inputs[0].float()
        rows = values[..., :count, :]
        scales = rows.abs().amax(-1, keepdim=True) / LARGEST_FP8
        rows.copy_(_e4m3(rows / scales) * scales)
        return values.bfloat16()
