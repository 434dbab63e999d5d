#!/usr/bin/env python3
"""Checks the `generate` example's tokens against a model in NumPy.

Usage: tests/against_llama.py EXAMPLE DIR

DIR holds the CPU, attention and OpenCL plugins. The example downloads the model.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "scripts"))
from llama_numpy import FOLDER, Llama

PATIENCE_SECONDS = 300
QUESTION = "Why is the sky blue? Réponds vite. 🚢"
# It is read in two parts.
LONG = " ".join(f"Crate {number} was loaded." for number in range(40)) + " How many were there?"
# How far a token's score may be below the best. Exact weights leave room only for a tie. The
# others round the weights to 8 bits, or the activations to a half type.
EXACT, ROUNDED = 1e-3, 0.5


class Example:
    def __init__(self, program, plugins, *flags):
        command = [program, "--json", "--plugins", plugins, *flags]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, encoding="utf-8", **pipes)
        self.lines, self.news = queue.Queue(), []
        threading.Thread(target=self.read_lines, daemon=True).start()
        threading.Thread(target=self.read_news, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.stdin.close()
        if failure:
            self.process.kill()
        assert self.process.wait(PATIENCE_SECONDS) == 0 or failure

    def read_lines(self):
        for line in self.process.stdout:
            self.lines.put(json.loads(line))
        self.lines.put(None)

    def read_news(self):
        for line in self.process.stderr:
            print("  example:", line, end="", flush=True)
            self.news.append(line)

    def has_said(self, words):
        return any(words in line for line in self.news)

    def ask(self, text, meanwhile=lambda: None):
        """Returns the prompt's tokens, the answer's, and the providers at its end."""
        print(text, file=self.process.stdin, flush=True)
        prompt, tokens = self.lines.get(timeout=PATIENCE_SECONDS)["prompt"], []
        while "token" in (line := self.lines.get(timeout=PATIENCE_SECONDS)):
            tokens.append(line["token"])
            if len(tokens) == 2:
                meanwhile()
        return prompt, tokens, line["providers"]

    def kill_workers(self):
        children = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        for child in " ".join(file.read_text() for file in children).split():
            if "libhotbay_cpu" in Path(f"/proc/{child}/maps").read_text():
                os.kill(int(child), signal.SIGKILL)


def check(reference, what, answer, margin):
    prompt, tokens, _ = answer
    assert len(tokens) >= 4, f"{what}: only {tokens}"
    reference.forget()
    scores = reference.read(prompt + tokens[:-1], scored=len(tokens))
    behind = scores.max(1) - scores[range(len(tokens)), tokens]
    assert behind.max() <= margin, f"{what}: {tokens}, where the reference has {scores.argmax(1)}"
    print(f"{what}: {(behind == 0).sum()} of {len(tokens)} tokens are the reference's first choice")


def through_changes(example, reference, builds, plugins):
    """The same answer is written over and over, until each change has taken effect."""
    first = example.ask(QUESTION)
    check(reference, "isolated", first, EXACT)
    assert first[2] == ["cpu"], first[2]

    def go_on(is_done, meanwhile=lambda: None):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            _, tokens, providers = example.ask(QUESTION, meanwhile)
            assert tokens == first[1], f"{tokens}, not {first[1]}"
            if is_done(providers):
                return
            assert time.monotonic() < deadline, "the change has not taken effect"

    shutil.copy(builds / "libhotbay_attention.so", plugins)
    go_on(lambda providers: providers == ["cpu", "attention"])
    with (plugins / "libhotbay_cpu.so").open("ab") as file:
        file.write(b"\0")
    go_on(lambda _: example.has_said(" 0 bytes copied"))
    # A kill between two calls fails none, so it may take a few.
    go_on(lambda _: example.has_said("redoing a step"), example.kill_workers)
    assert not example.has_said("rolled-back")
    print("the answer stayed the same through a new plugin, a swap and a killed worker")


def write_small_model(folder):
    """One with random weights and a head of its own. A debug build converts the real one slowly."""
    hidden, wide, keys, words = 48, 80, 24, 49152
    config = json.loads((FOLDER / "config.json").read_text())
    config.update(hidden_size=hidden, intermediate_size=wide, tie_word_embeddings=False)
    config.update(num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=2)
    shapes = {
        "model.embed_tokens": (words, hidden),
        "lm_head": (words, hidden),
        "model.norm": (hidden,),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        for name, rows in (("q", hidden), ("k", keys), ("v", keys), ("o", hidden)):
            shapes[f"{layer}.self_attn.{name}_proj"] = rows, hidden
        shapes[f"{layer}.mlp.gate_proj"] = shapes[f"{layer}.mlp.up_proj"] = wide, hidden
        shapes[f"{layer}.mlp.down_proj"] = hidden, wide
        shapes[f"{layer}.input_layernorm"] = shapes[f"{layer}.post_attention_layernorm"] = (hidden,)
    header, data, random = {}, b"", np.random.default_rng(1)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) * (0.2 if len(shape) == 2 else 1)
        start, data = len(data), data + (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        header[f"{name}.weight"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(FOLDER / "tokenizer.json", folder)
    return folder


def refuses_wrong_input(program, small):
    def run(given, **changes):
        (small / "config.json").write_text(json.dumps(json.loads(config) | changes))
        command = [program, f"--model={small}", "--device=cpu:0", "--tokens=1", "--raw", "--json"]
        return subprocess.run(command, input=given, text=True, capture_output=True, check=False)

    config = (small / "config.json").read_text()
    for changes, words in (
        ({"num_hidden_layers": 1}, "more layers"),
        ({"hidden_act": "gelu"}, "`hidden_act`"),
        ({"model_type": "bert", "hidden_size": None}, "`model_type`"),
        ({"rope_theta": 0}, "`rope_theta`"),
    ):
        ran = run("Hello\n", **changes)
        assert ran.returncode == 1 and words in ran.stderr, (changes, ran.stderr)
    ran = run("Hello\n\nWorld\n")
    assert ran.stdout.count('"token"') == 2 and "that line is skipped" in ran.stderr, ran


def main():
    program, builds = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        plugins = Path(scratch)
        shutil.copy(builds / "libhotbay_cpu.so", plugins)
        with Example(program, plugins, "--isolate", "--tokens=12") as example:
            example.ask(QUESTION)
            reference = Llama(FOLDER)
            through_changes(example, reference, builds, plugins)

        with Example(program, plugins, "--tokens=12", "--raw") as example:
            check(reference, "a long prompt", example.ask(LONG), EXACT)

        small = write_small_model(plugins / ".model")
        shutil.copy(builds / "libhotbay_opencl.so", plugins)
        for way, weights, margin in (
            ("--device=cpu:0", "f32", EXACT),
            ("--device=cpu:0", "q8", ROUNDED),
            ("--device=cpu:0 --built-in", "f16", ROUNDED),
            ("--device=opencl:0", "f32", EXACT),
            ("--device=opencl:0", "bf16", ROUNDED),
            ("--device=opencl:0", "q8", ROUNDED),
        ):
            flags = [
                *way.split(),
                f"--weights={weights}",
                f"--model={small}",
                "--tokens=8",
                "--raw",
            ]
            with Example(program, plugins, *flags) as example:
                check(Llama(small), f"{way}, {weights}", example.ask(QUESTION), margin)
        refuses_wrong_input(program, small)


if __name__ == "__main__":
    main()
