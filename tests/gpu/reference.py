"""A shape with random weights in `transformers`, and the errors of logprobs against its float32 results."""

import copy
import gc
import json
import statistics
import time
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from answers import Answers
from picture import Picture, write_chat_files
from rule import Errors

LAYERS = 4
TOKENS_A_PASS = 16_384
LOGIT_ROWS = 2_048
# The spread of a product of unit inputs: what weights of 0.02 give at a hidden size of 4,096. With the same weights a
# narrower model would attend almost evenly, and hide mistakes in attention.
GAIN = 1.28
WARM_UP_RUNS = 3


def text_config(shape: dict[str, Any]) -> dict[str, Any]:
    return shape.get("text_config", shape)


def _cut(shape: dict[str, Any]) -> dict[str, Any]:
    """A tower keeps all its blocks."""
    shape = copy.deepcopy(shape)
    text = text_config(shape)
    text["num_hidden_layers"] = min(LAYERS, text["num_hidden_layers"])
    if "layer_types" in text:
        del text["layer_types"][LAYERS:]
    return shape


def _draw(name: str, tensor: torch.Tensor, model: Any) -> None:
    owner = model.get_submodule(name.rpartition(".")[0])
    if name.endswith("A_log"):
        # From heads that forget at once to heads that remember a thousand tokens.
        tensor.uniform_(-7, 2)
    elif tensor.ndim == 1:
        # Qwen3.5 adds one to the weights of its norms.
        is_centred = name.endswith("bias") or type(owner).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
        tensor.normal_(0 if is_centred else 1, 0.1)
    else:
        # These have far fewer inputs than the hidden size: latent attention's expansions, a convolution and a tower.
        is_narrow = name.endswith(("_b_proj.weight", "conv1d.weight")) or ".visual." in name
        inputs = tensor[0].numel() if is_narrow else model.config.get_text_config().hidden_size
        tensor.normal_(0, GAIN / inputs**0.5)


class Reference:
    # Whether the model in bfloat16 also rounds inputs or a cache to FP8.
    has_fp8_noise = False

    def __init__(self, shape, device, folder):
        """Also saves the model in `folder`."""
        (folder / "config.json").write_text(json.dumps(_cut(shape)))
        self.has_experts = "num_experts_per_tok" in text_config(shape)
        has_tower = "vision_config" in shape
        if has_tower:
            write_chat_files(shape, folder)
        config = AutoConfig.from_pretrained(folder)
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        # cuDNN would build a kernel for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # The plain loop over experts is the only implementation that runs in float32 everywhere.
        options = {"attn_implementation": "sdpa"} | ({"experts_implementation": "eager"} if self.has_experts else {})
        with torch.device(device):
            kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
            model = kind.from_config(config, dtype=torch.bfloat16, **options)
        model.eval().requires_grad_(False)
        tensors = {name: value.data for name, value in model.named_parameters()}
        tensors |= {name: value for name, value in model.named_buffers() if name.endswith("correction_bias")}
        for name, tensor in tensors.items():
            _draw(name, tensor, model)
        save_file(tensors, folder / "model.safetensors")
        self.device = device
        self.folder = folder
        self.narrow = model
        self.exact = copy.deepcopy(model).float()

    def release_memory(self) -> None:
        """Leaves a server the part of the card that earlier tests have used."""
        gc.collect()
        torch.cuda.empty_cache()

    def errors(self, answers: Answers) -> tuple[Errors, Errors]:
        """Flotilla's errors, then those of `transformers` in bfloat16, each on its own best tokens."""
        exact, narrow = (self._states(model, answers) for model in (self.exact, self.narrow))
        top_ids, top_logprobs = self._best(answers)
        ours, theirs = [], []
        for first in range(0, len(exact), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            truth = self.exact.lm_head(exact[rows]).log_softmax(-1)
            best = self.narrow.lm_head(narrow[rows]).float().log_softmax(-1).topk(top_ids.shape[1])
            ours.append(_compare(truth, top_ids[rows], top_logprobs[rows]))
            theirs.append(_compare(truth, best.indices, best.values))
        return _summarise(ours), _summarise(theirs)

    def distance(self, answers: Answers) -> float:
        """Flotilla's median error against the model in bfloat16, which is exact enough for one that is wrong."""
        parts = (it.split(LOGIT_ROWS) for it in (self._states(self.narrow, answers), *self._best(answers)))
        comparisons = [
            _compare(self.narrow.lm_head(states).float().log_softmax(-1), ids, logprobs)
            for states, ids, logprobs in zip(*parts, strict=True)
        ]
        return _summarise(comparisons).median

    def tower_seconds(self, picture: Picture, runs: int) -> float:
        """In bfloat16, from patches on the device to features on it: the median, under the faster choice of kernels."""
        patches, grid = picture.patches(self.narrow.config.vision_config, self.device)
        patches = patches.bfloat16()

        def run() -> float:
            began = time.perf_counter()
            # Reading a value waits for the device.
            self.narrow.model.visual(patches, grid_thw=grid).pooler_output[-1, -1].item()
            return time.perf_counter() - began

        medians = []
        for with_cudnn in (True, False):
            torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
            medians.append(statistics.median([run() for _ in range(WARM_UP_RUNS + runs)][WARM_UP_RUNS:]))
        return min(medians)

    def _picture_inputs(self, ids: torch.Tensor, picture: Picture) -> dict[str, torch.Tensor]:
        patches, grid = picture.patches(self.narrow.config.vision_config, self.device)
        kinds = (ids == self.narrow.config.image_token_id).int()
        return {"pixel_values": patches, "image_grid_thw": grid, "mm_token_type_ids": kinds}

    def _best(self, answers: Answers) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = torch.tensor(answers.best[answers.rows], dtype=torch.float64, device=self.device)
        return pairs[..., 0].long(), pairs[..., 1].float()

    def _states(self, model: Any, answers: Answers) -> torch.Tensor:
        """The final hidden states that predict each token that is judged."""
        sequences, starts, picture = answers.sequences, answers.starts, answers.picture
        longest = max(map(len, sequences))
        count = max(1, TOKENS_A_PASS // longest)
        states = []
        for first in range(0, len(sequences), count):
            some = sequences[first : first + count]
            # Padding on the right needs no mask under causal attention.
            ids = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens in some], device=self.device)
            inputs = self._picture_inputs(ids, picture) if picture else {}
            hidden = model.model(input_ids=ids, use_cache=False, **inputs).last_hidden_state
            for row, tokens in enumerate(some):
                states.append(hidden[row, starts[first + row] - 1 : len(tokens) - 1])
        assert sum(map(len, states)) == len(answers.best)
        return torch.cat(states)[answers.rows]


def _compare(truth, ids, logprobs):
    return (truth.gather(1, ids) - logprobs).abs().flatten(), truth.argmax(1) == ids[:, 0]


def _summarise(comparisons):
    errors, agreements = (torch.cat(parts).float() for parts in zip(*comparisons, strict=True))
    figures = (errors.median(), errors.quantile(0.99), errors.max(), agreements.mean())
    return Errors(*(figure.item() for figure in figures))
