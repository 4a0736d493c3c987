"""A random picture as Flotilla and as a Qwen tower in `transformers` take it, and the files that a chat needs."""

import base64
import json
import struct
import zlib
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

SIDE = 1_024
MEAN = SPREAD = 0.5
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
)


def write_chat_files(shape: dict[str, Any], folder: Path) -> None:
    """Token 7 is the word `t7`, and the template adds nothing but a picture's markers."""
    markers = {shape[key]: marker for key, marker in MARKERS.items()}
    words = {markers.get(token, f"t{token}"): token for token in range(shape["text_config"]["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(markers.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sizes = {"shortest_edge": SIDE, "longest_edge": SIDE * SIDE}
    processor = {"image_mean": [MEAN] * 3, "image_std": [SPREAD] * 3, "size": sizes}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


class Picture:
    """Coloured blocks under noise, so that patches differ. Its size needs no resizing."""

    def __init__(self, seed: int) -> None:
        source = torch.Generator().manual_seed(seed)
        blocks = torch.randint(192, (SIDE // 64, SIDE // 64, 3), generator=source)
        noise = torch.randint(64, (SIDE, SIDE, 3), generator=source)
        self.pixels = (blocks.repeat_interleave(64, 0).repeat_interleave(64, 1) + noise).to(torch.uint8)

    def part(self) -> dict[str, Any]:
        """Of a chat message, as a PNG."""

        def chunk(kind: bytes, data: bytes) -> bytes:
            return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

        header = struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
        rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in self.pixels.numpy()), 1)
        png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}

    def patches(self, tower: Any, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """For a tower of this config: the patches, with those that merge next to each other, and their grid."""
        size, merge, frames = tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size
        cells = SIDE // size // merge
        values = (self.pixels.to(device) / 255 - MEAN) / SPREAD
        patches = values.view(cells, merge, size, cells, merge, size, 3).permute(0, 3, 1, 4, 6, 2, 5)
        patches = patches.reshape(-1, 3, 1, size * size).expand(-1, -1, frames, -1).flatten(1)
        return patches, torch.tensor([[1, SIDE // size, SIDE // size]], device=device)
