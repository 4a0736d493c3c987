"""A random LoRA adapter on every projection, saved as PEFT does and applied to a reference with hooks."""

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from reference import Reference

RANK = 16
SCALE = 2
# The spread of an adapter's term for unit inputs: a fifth of its projection's, and far above any rounding.
STRENGTH = 0.25


class Adapter:
    def __init__(self, reference: Reference, folder: Path, seed: int) -> None:
        torch.manual_seed(seed)
        self.reference = reference
        self.folder = folder
        self.pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, module in reference.narrow.named_modules():
            if name.endswith("_proj"):
                outputs, inputs = module.weight.shape
                down = module.weight.new_empty(RANK, inputs).normal_(0, inputs**-0.5)
                self.pairs[name] = down, module.weight.new_empty(outputs, RANK).normal_(0, STRENGTH / SCALE / RANK**0.5)
        tensors = {
            f"base_model.model.{name}.lora_{side}.weight": matrix
            for name, pair in self.pairs.items()
            for side, matrix in zip("AB", pair, strict=True)
        }
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for model in (self.reference.exact, self.reference.narrow):
                for name in self.pairs:
                    hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(self._add, name)))
            yield

    def _add(self, name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = (matrix.to(output.dtype) for matrix in self.pairs[name])
        return output + inputs[0] @ down.T @ up.T * SCALE
