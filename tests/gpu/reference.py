"""A shape with random weights in `transformers`, and the errors of logprobs against its float32 results."""

import copy
import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

LAYERS = 4
TOKENS_A_PASS = 16_384
LOGIT_ROWS = 2_048
# The spread of a product of unit inputs: what weights of 0.02 give at a hidden size of 4,096. With the same weights a
# narrower model would attend almost evenly, and hide mistakes in attention.
GAIN = 1.28


@dataclass
class Errors:
    median: float
    percentile_99: float
    maximum: float
    same_greedy: float


class Reference:
    def __init__(self, shape, device, folder):
        """Also saves the model in `folder`."""
        layers = min(LAYERS, shape["num_hidden_layers"])
        (folder / "config.json").write_text(json.dumps({**shape, "num_hidden_layers": layers}))
        self.has_experts = "num_experts_per_tok" in shape
        config = AutoConfig.from_pretrained(folder)
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("highest")
        # cuDNN would build a kernel for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # The plain loop over experts is the only implementation that runs in float32 everywhere.
        options = {"attn_implementation": "sdpa"} | ({"experts_implementation": "eager"} if self.has_experts else {})
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
        model.eval().requires_grad_(False)
        tensors = {name: value.data for name, value in model.named_parameters()}
        tensors |= {name: value for name, value in model.named_buffers() if name.endswith("correction_bias")}
        for name, tensor in tensors.items():
            if tensor.ndim == 1:
                tensor.normal_(0 if name.endswith("bias") else 1, 0.1)
            else:
                # Latent attention expands from far fewer inputs than the hidden size.
                inputs = tensor.shape[1] if name.endswith("_b_proj.weight") else config.hidden_size
                tensor.normal_(0, GAIN / inputs**0.5)
        save_file(tensors, folder / "model.safetensors")
        self.device = device
        self.narrow = model
        self.exact = copy.deepcopy(model).float()

    def errors(self, sequences, starts, top_ids, top_logprobs):
        """Flotilla's errors, then those of `transformers` in bfloat16, each on its own best tokens.

        The lists have a row for every token of every sequence from its start on, best first.
        """
        exact, narrow = (self._states(model, sequences, starts) for model in (self.exact, self.narrow))
        top_ids, top_logprobs = (torch.tensor(rows, device=self.device) for rows in (top_ids, top_logprobs))
        assert len(top_ids) == len(exact)
        ours, theirs = [], []
        for first in range(0, len(exact), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            truth = self.exact.lm_head(exact[rows]).log_softmax(-1)
            best = self.narrow.lm_head(narrow[rows]).float().log_softmax(-1).topk(top_ids.shape[1])
            ours.append(_compare(truth, top_ids[rows], top_logprobs[rows]))
            theirs.append(_compare(truth, best.indices, best.values))
        return _summarise(ours), _summarise(theirs)

    def _states(self, model, sequences, starts):
        """The final hidden states that predict each token from its sequence's start on."""
        longest = max(map(len, sequences))
        count = max(1, TOKENS_A_PASS // longest)
        states = []
        for first in range(0, len(sequences), count):
            some = sequences[first : first + count]
            # Padding on the right needs no mask under causal attention.
            ids = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens in some], device=self.device)
            hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state
            for row, tokens in enumerate(some):
                states.append(hidden[row, starts[first + row] - 1 : len(tokens) - 1])
        return torch.cat(states)


def _compare(truth, ids, logprobs):
    return (truth.gather(1, ids) - logprobs).abs().flatten(), truth.argmax(1) == ids[:, 0]


def _summarise(comparisons):
    errors, agreements = (torch.cat(parts).float() for parts in zip(*comparisons, strict=True))
    figures = (errors.median(), errors.quantile(0.99), errors.max(), agreements.mean())
    return Errors(*(figure.item() for figure in figures))
