#!/usr/bin/env python3
"""Compares the `embed` example with ONNX Runtime, which runs its own export of the model.

Usage: tests/against_onnx.py [--speed] EXAMPLE PLUGIN DEVICE

It checks the embeddings before, during and after swaps. With --speed it measures instead.
It needs NumPy, onnxruntime, tokenizers and huggingface_hub, and downloads the model twice.
"""

import argparse
import json
import queue
import random
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

EXPORT = "Xenova/all-MiniLM-L6-v2"
LEAST_COSINE = 0.9999
SWAPS = 2
# The turns are many and short, since a shared machine's speed changes from second to second.
ROUNDS = 25
PATIENCE_SECONDS = 300
SENTENCES = [
    "The ferry left the harbour before dawn.",
    "",
    "no",
    "Replace the plugin while the program keeps answering, and nobody notices a thing.",
    "Die Fähre verließ den Hafen vor Sonnenaufgang.",
    "Паром вышел из гавани до рассвета.",
    "渡轮在黎明前离开了港口。",
    "غادرت العبارة الميناء قبل الفجر.",
    "¿Qué pasó? 🚢 naïve café — 3.14159",
]
# Past the 256 tokens that the model reads.
LONG = " ".join(f"Crate {number} was loaded." for number in range(70))


class Reference:
    def __init__(self):
        self.session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(256)

    def embed(self, sentences):
        """Batches as the example does: 32 sentences of like length, padded to the longest."""
        tokens = [self.tokenizer.encode(sentence).ids for sentence in sentences]
        order = sorted(range(len(tokens)), key=lambda index: len(tokens[index]))
        embeddings = np.empty((len(tokens), 384), np.float32)
        for start in range(0, len(order), 32):
            batch = order[start : start + 32]
            ids = np.zeros((len(batch), len(tokens[batch[-1]])), np.int64)
            mask = ids.copy()
            for row, index in enumerate(batch):
                ids[row, : len(tokens[index])] = tokens[index]
                mask[row, : len(tokens[index])] = 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            states = self.session.run(None, inputs)[0]
            sums = np.einsum("stf,st->sf", states, mask.astype(np.float32))
            embeddings[batch] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return embeddings


class Example:
    def __init__(self, program, plugins, device):
        command = [program, "--json", "--plugins", plugins, "--device", device]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, encoding="utf-8", **pipes)
        self.answers, self.swaps = queue.Queue(), []
        threading.Thread(target=self.read_answers, daemon=True).start()
        threading.Thread(target=self.read_news, daemon=True).start()

    def read_answers(self):
        for line in self.process.stdout:
            self.answers.put(line)
        self.answers.put("the example has ended")

    def read_news(self):
        for line in self.process.stderr:
            print("  example:", line, end="", flush=True)
            if " swapped: " in line:
                self.swaps.append(line)

    def answer(self, sentences):
        self.process.stdin.write("".join(f"{sentence}\n" for sentence in sentences))
        self.process.stdin.flush()
        return [self.answers.get(timeout=PATIENCE_SECONDS) for _ in sentences]


def check(example, reference, plugin):
    def compare(when, sentences):
        ours = np.array([json.loads(line) for line in example.answer(sentences)])
        lengths = np.linalg.norm(ours, axis=1)
        cosines = (ours * reference.embed(sentences)).sum(axis=1) / lengths
        assert np.allclose(lengths, 1, atol=1e-4), f"{when}: lengths of {lengths}"
        assert cosines.min() >= LEAST_COSINE, f"{when}: cosines of {cosines}"
        return cosines.min()

    least = min(compare("before", SENTENCES), compare("when long", [LONG, SENTENCES[0]]))
    for swap in range(SWAPS):
        with plugin.open("ab") as file:
            file.write(b"\0")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(example.swaps) == swap:
            assert time.monotonic() < deadline, "the new build was not swapped in"
            least = min(least, compare("during a swap", SENTENCES))
    least = min(least, compare("after", SENTENCES), compare("alone", SENTENCES[:1]))
    assert all(swap.endswith(" 0 bytes copied\n") for swap in example.swaps), example.swaps
    print(f"the least cosine was 1 - {1 - least:.1e}, across {len(example.swaps)} swaps")


def measure(example, reference):
    """Both read the same made-up sentences of 5 to 30 words, in turns."""
    words = " ".join(SENTENCES[:4]).split()
    choose = random.Random(1)
    sentences = [" ".join(choose.choices(words, k=choose.randint(5, 30))) for _ in range(256)]
    for size, count in ((256, 256), (1, 96)):
        groups = [sentences[start : start + size] for start in range(0, count, size)]
        rates = {example.answer: [], reference.embed: []}
        for _ in range(ROUNDS):
            for embed, seen in rates.items():
                embed(groups[0][:32])
                start = time.perf_counter()
                for group in groups:
                    embed(group)
                seen.append(count / (time.perf_counter() - start))
                time.sleep(0.5)  # ONNX Runtime's threads spin for a while
        ours, theirs = (statistics.median(seen) for seen in rates.values())
        low, middle, high = statistics.quantiles(np.divide(*rates.values()))
        print(
            f"{size} at a time: {ours:.0f} sentences a second, and {theirs:.0f} for "
            f"ONNX Runtime {onnxruntime.__version__}: {middle:.2f}, "
            f"with quartiles of {low:.2f} and {high:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("device")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    reference = Reference()
    with tempfile.TemporaryDirectory() as plugins:
        plugin = Path(shutil.copy(options.plugin, plugins))
        example = Example(options.example, plugins, options.device)
        try:
            if options.speed:
                measure(example, reference)
            else:
                check(example, reference, plugin)
            example.process.stdin.close()
            assert example.process.wait(PATIENCE_SECONDS) == 0
        finally:
            example.process.kill()


if __name__ == "__main__":
    main()
