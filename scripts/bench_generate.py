#!/usr/bin/env python3
"""Runs the `generate` example in turns with NumPy and llama.cpp, and prints tokens a second.

Usage: scripts/bench_generate.py [--rounds N] [DIR]

DIR holds release builds, with the example (default: target/release). It needs NumPy, gguf, and
llama-cpp-python built for this processor: `pip install --no-binary llama-cpp-python ...`.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf  # type: ignore[import-not-found, unused-ignore]
import llama_cpp  # type: ignore[import-not-found, unused-ignore]
import numpy as np
from llama_numpy import FOLDER, Llama

# It comes to 256 tokens.
PROMPT = (
    " ".join(["The ferry left the harbour before dawn, and nobody saw it go."] * 18)
    + " So who was there"
)
STEPS = 64
# A peer's threads spin for a while after its work, and would take a core from the next.
SETTLE_SECONDS = 0.5
# The rates of reading the prompt and of decoding, and the tokens that were decoded.
Outcome = tuple[float, float, list[int]]


class Example:
    """A running copy, with the CPU and attention plugins."""

    def __init__(self, builds: Path, plugins: Path, flags: list[str]) -> None:
        command = [str(builds / "examples/generate"), "--json", "--raw", f"--tokens={STEPS}"]
        self.process = subprocess.Popen(
            [*command, f"--plugins={plugins}", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.prompt: list[int] = []
        self.run()

    def run(self) -> Outcome:
        assert self.process.stdin and self.process.stdout
        print(PROMPT, file=self.process.stdin, flush=True)
        first, *steps, last = (json.loads(self.process.stdout.readline()) for _ in range(STEPS + 2))
        self.prompt = first["prompt"]
        return last["reading"], last["decoding"], [step["token"] for step in steps]


def timed(prompt: list[int], best_after: Callable[[list[int]], int]) -> Outcome:
    start = time.perf_counter()
    tokens = [best_after(prompt)]
    read = time.perf_counter()
    for _ in range(STEPS):
        tokens.append(best_after(tokens[-1:]))
    return len(prompt) / (read - start), STEPS / (time.perf_counter() - read), tokens[:STEPS]


def write_gguf(model: Llama, kind: str, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in model.tensors.items():
        if name == "lm_head" and config["tie_word_embeddings"]:
            continue
        if name.endswith(("q_proj", "k_proj")):
            # llama.cpp turns neighbouring elements, and not those half a head apart.
            tensor = (
                tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        writer.add_tensor(f"{names[name]}.weight", gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_peer(path: Path, vocabulary: int, prompt: list[int]) -> Callable[[], Outcome]:
    weights = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    context = llama_cpp.llama_init_from_model(weights, settings)

    def best_after(tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        scores = llama_cpp.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(scores, (vocabulary,)).argmax())

    def run() -> Outcome:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        return timed(prompt, best_after)

    return run


def compare(
    name: str, ours: Example, peer: str, run_peer: Callable[[], Outcome], rounds: int
) -> None:
    run_peer()
    pairs = []
    for _ in range(rounds):
        time.sleep(SETTLE_SECONDS)
        pairs.append((ours.run(), run_peer()))
    ours.process.communicate()
    line = f"{name:14} against {peer:15}"
    for part, rates in (
        ("prompt", [(own[0], other[0]) for own, other in pairs]),
        ("decoding", [(own[1], other[1]) for own, other in pairs]),
    ):
        own_rate, other_rate = (statistics.median(side) for side in zip(*rates, strict=True))
        ratios = [own / other for own, other in rates]
        line += f"  {part} {own_rate:4.0f} / {other_rate:3.0f} = {statistics.median(ratios):.2f}"
        line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    same = len(os.path.commonprefix([side[2] for side in pairs[0]]))
    print(f"{line}  the first {same} tokens agree", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="?", type=Path, default=Path("target/release"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    llama_cpp.llama_backend_init()
    print(
        f"llama-cpp-python {llama_cpp.__version__}:", llama_cpp.llama_print_system_info().decode()
    )
    with tempfile.TemporaryDirectory() as scratch:
        plugins = Path(scratch)
        for plugin in ("cpu", "attention"):
            shutil.copy(options.builds / f"libhotbay_{plugin}.so", plugins)
        # The example downloads the model, so it goes first.
        first = Example(options.builds, plugins, [])
        first.process.communicate()
        model, prompt = Llama(FOLDER), first.prompt
        print(
            f"A prompt of {len(prompt)} tokens, and {STEPS} steps. Each pair is hotbay and its peer."
        )

        def run_numpy() -> Outcome:
            model.forget()
            return timed(prompt, lambda tokens: int(model.read(tokens).argmax()))

        for kind in ("f32", "bf16", "f16"):
            ours = Example(options.builds, plugins, ["--built-in", f"--weights={kind}"])
            compare(f"built-in {kind}", ours, "NumPy f32", run_numpy, options.rounds)
        for kind, theirs in (("bf16", "BF16"), ("q8", "Q8_0")):
            write_gguf(model, theirs, plugins / f".{kind}.gguf")
            peer = llama_cpp_peer(plugins / f".{kind}.gguf", model.config["vocab_size"], prompt)
            ours = Example(options.builds, plugins, [f"--weights={kind}"])
            compare(f"named {kind}", ours, f"llama.cpp {theirs}", peer, options.rounds)


if __name__ == "__main__":
    main()
