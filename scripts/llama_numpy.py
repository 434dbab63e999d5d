"""A Llama model in NumPy's f32, which shares no code with the `generate` example.

It is the reference for that example's tokens, and one of the peers for its speed.
"""

import json
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Where the example keeps what it has downloaded.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = CACHE / "hotbay/models" / MODEL


def read_bf16(path: Path) -> dict[str, Array]:
    """The tensors of a safetensors file that holds bf16, which NumPy lacks."""
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        bits = np.array(file[start + first : start + end]).view("<u2").astype(np.uint32) << 16
        tensors[name.removesuffix(".weight")] = bits.view(np.float32).reshape(entry["shape"])
    return tensors


class Llama:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = read_bf16(folder / "model.safetensors")
        self.tensors.setdefault("lm_head", self.tensors["model.embed_tokens"])
        self.cache: dict[int, tuple[Array, Array]] = {}
        self.length = 0

    def forget(self) -> None:
        self.cache, self.length = {}, 0

    def norm(self, x: Array, name: str) -> Array:
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        normal: Array = x / size * self.tensors[name]
        return normal

    def attend(self, x: Array, layer: int, turns: NDArray[np.complex64]) -> Array:
        tokens, half = turns.shape
        shared = self.config["num_key_value_heads"]

        def heads(name: str) -> Array:
            rows = x @ self.tensors[f"model.layers.{layer}.self_attn.{name}_proj"].T
            return rows.reshape(tokens, shared, -1, 2 * half).transpose(1, 2, 0, 3)

        def turned(vectors: Array) -> Array:
            points = (vectors[..., :half] + 1j * vectors[..., half:]) * turns
            return np.concatenate([points.real, points.imag], -1)

        queries, keys, values = turned(heads("q")), turned(heads("k")), heads("v")
        if layer in self.cache:
            keys = np.concatenate([self.cache[layer][0], keys], 2)
            values = np.concatenate([self.cache[layer][1], values], 2)
        self.cache[layer] = keys, values
        scores = queries @ keys.mT * (2 * half) ** -0.5
        scores += np.triu(np.full(scores.shape[2:], -np.inf, np.float32), self.length + 1)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: Array = shares @ values / shares.sum(-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)

    def read(self, tokens: list[int], scored: int = 1) -> Array:
        """Takes more tokens, and returns the scores that follow each of the last `scored`."""
        half = self.config["hidden_size"] // self.config["num_attention_heads"] // 2
        speeds = self.config["rope_theta"] ** (-np.arange(half) / half)
        angles = np.outer(self.length + np.arange(len(tokens)), speeds)
        turns = np.exp(1j * angles).astype(np.complex64)
        x = self.tensors["model.embed_tokens"][tokens]
        for layer in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{layer}."
            attended = self.attend(self.norm(x, at + "input_layernorm"), layer, turns)
            x = x + attended @ self.tensors[at + "self_attn.o_proj"].T
            normal = self.norm(x, at + "post_attention_layernorm")
            gate, up = (normal @ self.tensors[f"{at}mlp.{it}_proj"].T for it in ("gate", "up"))
            x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ self.tensors[at + "mlp.down_proj"].T
        self.length += len(tokens)
        return self.norm(x[-scored:], "model.norm") @ self.tensors["lm_head"].T
