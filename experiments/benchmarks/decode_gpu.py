"""Times greedy decoding on a GPU beside transformers, eager and compiled to CUDA graphs. It downloads nothing.

The model is GPT-2 with random weights. Each side lives in its own process, and they take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import gptjax

VOCABULARY, SHORT_PROMPT, LONG_PROMPT = 50_257, 16, 512
SIDES = ("gptjax-float32", "eager-float32", "gptjax-bfloat16", "gptjax-int8", "eager-bfloat16", "compiled-bfloat16")


def write_model(folder, layers):
    """Its tokens are the words 0, 1, 2 and so on, and none of them ends a sample."""
    import tokenizers
    import transformers

    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    # With GPT-2's GELU in one kernel, and weights large enough that no two tokens are nearly tied.
    settings = {"activation_function": "gelu_pytorch_tanh", "initializer_range": 0.05}
    config = transformers.GPT2Config(n_layer=layers, bos_token_id=None, eos_token_id=None, **settings)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def load_gptjax(folder, dtype):
    lm = gptjax.load(folder, quantize="int8", dtype="bfloat16") if dtype == "int8" else gptjax.load(folder, dtype=dtype)
    return lambda texts, count: lm.generate(texts, count, temperature=0)


def load_transformers(folder, dtype, compiled):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    cache = "static" if compiled else None  # With this one, `generate` compiles the model.

    def generate(texts, count):
        inputs = tokenizer(texts, return_tensors="pt", return_token_type_ids=False).to(device)
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, cache_implementation=cache)
        return tokenizer.batch_decode(ids[:, -count:])

    return generate


def serve(side, folder):
    """Answers each request on stdin with the seconds that it took, and the words."""
    gptjax.configure()
    form, dtype = side.split("-")
    generate = load_gptjax(folder, dtype) if form == "gptjax" else load_transformers(folder, dtype, form == "compiled")
    for line in sys.stdin:
        rows, length, count = json.loads(line)
        prompts = [" ".join(map(str, range(row, row + length))) for row in range(rows)]
        start = time.perf_counter()
        texts = generate(prompts, count)
        print(json.dumps([time.perf_counter() - start, [text.split() for text in texts]]), flush=True)


def ask(workers, request):
    """All of these at once."""
    for worker in workers.values():
        print(json.dumps(request), file=worker.stdin, flush=True)
    answers = {side: worker.stdout.readline() for side, worker in workers.items()}
    if failed := [side for side, answer in answers.items() if not answer]:
        sys.exit(f"The {failed[0]} side failed; its error is above.")
    return {side: json.loads(answer) for side, answer in answers.items()}


def compare(folder, sides, new_tokens, rounds):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The sides share a GPU.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    workers = {side: subprocess.Popen([sys.executable, __file__, "--serve", side, folder], **pipes) for side in sides}
    requests = {
        f"{new_tokens} tokens at batch 1, tokens a second": (1, SHORT_PROMPT, new_tokens),
        f"{new_tokens} tokens at batch 8, tokens a second": (8, SHORT_PROMPT, new_tokens),
        f"A prompt of {LONG_PROMPT} tokens, milliseconds to the first new one": (1, LONG_PROMPT, 1),
    }
    try:
        for title, request in requests.items():
            ask(workers, request)  # It compiles, and the next records CUDA graphs.
            words = {side: answer[1] for side, answer in ask(workers, request).items()}
            exact = [words[side] for side in sides if side.endswith("float32")]
            assert all(each == exact[0] for each in exact), "The float32 sides disagree."
            assert all(len(row) == request[2] for rows in words.values() for row in rows), "A side ended early."
            turns = [{side: ask({side: workers[side]}, request)[side][0] for side in sides} for _ in range(rounds)]
            print(f"\n{title}")
            for side in sides:
                seconds = [turn[side] for turn in turns]
                figures = sorted(request[0] * request[2] / s if request[2] > 1 else 1000 * s for s in seconds)
                print(f"  {side:18} {figures[rounds // 2]:8,.1f} ({figures[0]:,.1f} to {figures[-1]:,.1f})", flush=True)
    finally:
        for worker in workers.values():
            worker.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--new_tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(*args.serve)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(scratch, args.layers)
            compare(scratch, args.sides.split(","), args.new_tokens, args.rounds)
