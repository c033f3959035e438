"""Times gptjax's greedy decoding of GPT-2 on the CPU beside transformers, CTranslate2 and llama.cpp.

Every side has the same threads, allocator setting and prompts, and loads the model from a local folder in its own
format. Each lives in its own process, and they take turns, so that a noisy machine slows all alike.
llama.cpp is timed by its own benchmark, on random tokens, which leaves out tokenizing and choosing a token.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gptjax

MODEL = "openai-community/gpt2"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()  # XLA takes them all.
WORDS = "the old river ran past a small town where people came to trade and to hear news".split()  # noqa: SIM905
SHORT_PROMPT, LONG_PROMPT = 16, 512
NEW_TOKENS = {1: 64, 8: 32}  # By batch size.
RIVALS = {
    "gptjax-float32": ("transformers-float32", "ctranslate2-float32"),
    "gptjax-int8": ("ctranslate2-int8", "llama.cpp-int8"),
}
SIDES = [side for ours, rivals in RIVALS.items() for side in (ours, *rivals)]


def prompts(rows, length):
    """Each word is one token."""
    return ["".join(f" {WORDS[(row + at) % len(WORDS)]}" for at in range(length)) for row in range(rows)]


def load_gptjax(folder, dtype):
    lm = gptjax.load(folder / f"gptjax-{dtype}")
    lm.tokenizer.eos_id = None  # As on the other sides, the end token does not end a sample.
    return lambda texts, count: lm.generate(texts, count, temperature=0)


def load_transformers(folder, dtype):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    # GPT-2's own GELU, in one kernel.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", activation_function="gelu_pytorch_tanh")

    @torch.inference_mode()
    def generate(texts, count):
        inputs = tokenizer(texts, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)
        return tokenizer.batch_decode(ids[:, -count:])

    return generate


def load_ctranslate2(folder, dtype):
    sys.modules.update(torch=None, transformers=None)  # It imports them if it can, though only to convert models.
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "hf/tokenizer.json"))
    model = ctranslate2.Generator(str(folder / f"ctranslate2-{dtype}"), compute_type=dtype, intra_threads=THREADS)

    def generate(texts, count):
        tokens = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
        results = model.generate_batch(tokens, max_length=count, end_token=[], include_prompt_in_result=False)
        assert all(len(result.sequences_ids[0]) == count for result in results)
        return tokenizer.decode_batch([result.sequences_ids[0] for result in results])

    return generate


def convert(folder):
    from ctranslate2.converters import TransformersConverter

    from gptjax.storage.models import export_model, open_model

    lm = gptjax.load(MODEL)
    lm.export(folder / "hf", format="hf")
    lm.export(folder / "gptjax-float32")
    lm.quantize().export(folder / "gptjax-int8")
    export_model(open_model(MODEL), folder / "llama.cpp-int8.gguf", "gguf", "int8")
    for dtype in ("float32", "int8"):
        TransformersConverter(MODEL).convert(str(folder / f"ctranslate2-{dtype}"), quantization=dtype)


def peak_bytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(side, folder):
    """Answers each request on stdin with the seconds that it took, the peak memory so far, and the texts."""
    gptjax.configure()
    library, dtype = side.split("-")
    loaders = {"gptjax": load_gptjax, "transformers": load_transformers, "ctranslate2": load_ctranslate2}
    generate = loaders[library](folder, dtype)
    for line in sys.stdin:
        rows, length, count = json.loads(line)
        start = time.perf_counter()
        texts = generate(prompts(rows, length), count)
        seconds = time.perf_counter() - start
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
        print(json.dumps({"seconds": seconds, "peak": peak, "texts": texts}), flush=True)


class Worker:
    def __init__(self, side, folder, python, cache):
        start = time.perf_counter()
        self.process = subprocess.Popen(
            [
                python if side.startswith("gptjax") else sys.executable,
                __file__,
                f"--serve={side}",
                f"--models={folder}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GPTJAX_CACHE": cache},
        )
        self.ask(1, SHORT_PROMPT, 1)
        self.cold_start = time.perf_counter() - start

    def ask(self, rows, length, count):
        print(json.dumps([rows, length, count]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()

    def decode(self, rows):
        """Tokens a second after the first, whose time is the prompt's."""
        first, whole = (self.ask(rows, SHORT_PROMPT, count)["seconds"] for count in (1, 1 + NEW_TOKENS[rows]))
        return rows * NEW_TOKENS[rows] / (whole - first)

    def prefill(self):
        return LONG_PROMPT / self.ask(1, LONG_PROMPT, 1)["seconds"]


class LlamaCpp:
    """The same measures, each by a run of `llama-batched-bench`."""

    def __init__(self, side, folder, *_):
        self.file, start = folder / f"{side}.gguf", time.perf_counter()
        self.ask(1, SHORT_PROMPT, 1, runs=1)
        self.cold_start = time.perf_counter() - start

    def ask(self, rows, length, count, runs=2):
        """The last run counts, so that it is as warm as the other sides."""
        options = {"-m": self.file, "-t": THREADS, "-ngl": 0, "-c": 1024, "--output-format": "jsonl"}
        options |= {"-npl": rows, "-npp": ",".join([str(length)] * runs), "-ntg": count - 1}
        command = ["llama-batched-bench", *(str(word) for option in options.items() for word in option)]
        with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
            log.seek(0)
            output = log.read()
        assert status == 0, output
        prompt, decoding = (float(re.findall(rf'"{key}": ([\d.]+)', output)[-1]) for key in ("t_pp", "t_tg"))
        return {"prompt": prompt, "decoding": decoding, "peak": peak_bytes(usage)}

    def close(self):
        """No process outlives a request."""

    def decode(self, rows):
        return rows * NEW_TOKENS[rows] / self.ask(rows, SHORT_PROMPT, 1 + NEW_TOKENS[rows])["decoding"]

    def prefill(self):
        return LONG_PROMPT / self.ask(1, LONG_PROMPT, 1)["prompt"]


def take_turns(workers, measure, rounds):
    results = {side: [] for side in workers}
    for _ in range(rounds):
        for side, worker in workers.items():
            results[side].append(measure(worker))
            time.sleep(0.2)  # OpenMP's threads spin for this long.
    return results


def spread(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(title, results):
    print(title)
    for side, speeds in results.items():
        print(f"  {side:21} {spread(speeds, 1)}")
    for ours, theirs in ((ours, theirs) for ours, rivals in RIVALS.items() for theirs in rivals):
        if ours in results and theirs in results:
            ratios = [a / b for a, b in zip(results[ours], results[theirs], strict=True)]
            print(f"  {ours} is {spread(ratios, 2)} times as fast as {theirs}", flush=True)


def compare(args, folder, scratch):
    workers = {}
    print(f"{MODEL} on {THREADS} threads; medians of {args.rounds} rounds, with their range")
    print("Seconds from the start of a process to its first token, and peak memory at batch 1")
    for side in args.sides.split(","):
        cache, uncompiled = str(scratch / f"cache-{side}"), ""
        start = LlamaCpp if side.startswith("llama.cpp") else Worker
        first = start(side, folder, args.python, cache)  # Also brings the files into memory, for every side alike.
        first.close()
        if side.startswith("gptjax"):
            uncompiled = f"  ({first.cold_start:.1f} s before anything was compiled)"
        workers[side] = worker = start(side, folder, args.python, cache)
        peak = worker.ask(1, SHORT_PROMPT, 8)["peak"]
        print(f"  {side:21} {worker.cold_start:4.1f} s {peak / 1e6:6,.0f} MB{uncompiled}", flush=True)

    texts = {side: worker.ask(8, SHORT_PROMPT, 8).get("texts") for side, worker in workers.items()}
    exact = [texts[side] for side in workers if side.endswith("float32")]
    assert all(text == exact[0] for text in exact), f"The float32 sides disagree: {texts}"
    for rows, count in NEW_TOKENS.items():
        results = take_turns(workers, lambda worker, rows=rows: worker.decode(rows), args.rounds)
        report(f"Decoding {count} tokens at batch {rows}, tokens a second", results)
    take_turns(workers, lambda worker: worker.prefill(), 1)  # A long prompt has a program of its own.
    results = take_turns(workers, lambda worker: worker.prefill(), args.rounds)
    report(f"Prefill of {LONG_PROMPT} tokens, tokens a second", results)
    for worker in workers.values():
        worker.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--python", default=sys.executable, help="the interpreter for gptjax, to try another JAX")
    parser.add_argument("--models", type=Path, help="keep the converted models in this folder, for the next run")
    parser.add_argument("--stock-mkl", action="store_true", help="on AMD's processors, leave the peers slow")
    parser.add_argument("--serve", choices=(*SIDES, "convert"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve == "convert":
        convert(args.models)
    elif args.serve:
        serve(args.serve, args.models)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.models or Path(scratch, "models")
            if not folder.exists():  # In its own process, since a child inherits its parent's peak memory.
                subprocess.run([sys.executable, __file__, "--serve=convert", f"--models={folder}"], check=True)
            if not args.stock_mkl:
                from fair_mkl import pass_for_intel

                pass_for_intel(scratch)
            compare(args, folder, Path(scratch))
