"""KL from the float model after `jaxint4 quantize`, on several kinds of text.

    python benchmarks/quality.py DATA_FOLDER [--model ID] [options of jaxint4 quantize]
    python benchmarks/quality.py DATA_FOLDER --score CHECKPOINT [--switch int8]

DATA_FOLDER holds wikitext2-test.txt, wikitext2-valid.txt, gsm8k-train.jsonl and e2e-dev.csv. The
first three kinds are those that the recipes were chosen on. The others played no part in that.
`--method nearest` gives the baseline.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxint4 as j4

WINDOW = 512


def kinds_of_text(data: Path, python: Path) -> dict[str, tuple[str, int]]:
    """Returns each kind's text, and the count of windows to score."""
    problems = map(json.loads, (data / "gsm8k-train.jsonl").read_text().splitlines())
    return {
        "wiki": ((data / "wikitext2-test.txt").read_text(), 16),
        "code": ((python / "argparse.py").read_text(), 6),
        "math": ("\n\n".join(f"{row['question']}\n{row['answer']}" for row in problems), 6),
        "table": ("\n".join((data / "e2e-dev.csv").read_text().splitlines()[::23]), 2),
        "legal": ((Path(__file__).parents[1] / "LICENSE").read_text(), 2),
        "c": (Path("/usr/include/stdio.h").read_text(), 2),
    }


def quantize(model: str, out: Path, flags: list[str]) -> dict[str, float]:
    """Runs the command in a new process with no compiled code, and returns what it cost."""
    command = [sys.executable, "-m", "jaxint4.cli", "quantize", model, str(out), *flags]
    environment = os.environ | {"XDG_CACHE_HOME": f"{out}-cache", "HF_HOME": _hub_home()}
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
    if status:
        sys.exit("jaxint4 quantize failed.")
    return {"CPU seconds": usage.ru_utime + usage.ru_stime, "peak GB": usage.ru_maxrss * 1024 / 1e9}


def _hub_home() -> str:
    from huggingface_hub.constants import HF_HOME

    return HF_HOME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--python", type=Path, default=Path("/usr/lib/python3.11"))
    parser.add_argument("--wiki", action="store_true", help="give it the peers' 64 windows")
    parser.add_argument("--windows", type=int, default=16, help="the most to score of each kind")
    parser.add_argument("--out", type=Path, help="keep the checkpoint here")
    parser.add_argument("--score", type=Path, help="score this checkpoint, and quantize nothing")
    parser.add_argument("--switch", choices=["int8", "int4"], help="round its activations first")
    arguments, flags = parser.parse_known_args()
    if arguments.score and (flags or arguments.wiki or arguments.out):
        parser.error("--score takes no options for quantizing")
    tokenizer = j4.load_tokenizer(arguments.model)
    kinds = kinds_of_text(arguments.folder, arguments.python)

    def windows(text: str, count: int) -> np.ndarray:
        return np.reshape(
            tokenizer.encode(text[: count * WINDOW * 8])[: count * WINDOW], (-1, WINDOW)
        )

    with tempfile.TemporaryDirectory() as scratch:
        if arguments.wiki:
            given = windows((arguments.folder / "wikitext2-valid.txt").read_text(), 64)
            Path(scratch, "wiki.txt").write_text(tokenizer.decode(given.ravel()))
            flags += ["--data", f"{scratch}/wiki.txt"]
        out = arguments.score or arguments.out or Path(scratch, "model")
        if not arguments.score:
            cost = quantize(arguments.model, out, flags)
            print(", ".join(f"{value:.2f} {name}" for name, value in cost.items()))
        ours = j4.load(out)
    if arguments.switch:
        ours = j4.with_activations(ours, arguments.switch)

    original = j4.load(arguments.model)
    print("kind      KL  perplexity  float")
    for kind, (text, count) in kinds.items():
        found = j4.evaluate(ours, windows(text, min(count, arguments.windows)), original)
        figures = f"{found.kl:.4f} {found.perplexity:11.2f} {found.reference_perplexity:6.2f}"
        print(f"{kind:5} {figures}", flush=True)


if __name__ == "__main__":
    main()
