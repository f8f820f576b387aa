"""Times `read_examples` on GSM8K, beside the same work in transformers.

    taskset -c 0 python benchmarks/reading.py DATA [--peers PEERS/bin/python]

Each timing is of a new process, and includes loading the tokenizer. The peer renders and encodes
each answer's prompt and its whole conversation, which is what it takes to mask the prompt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = """
import sys, time, jaxint4 as j4
load, read = j4.load_tokenizer, j4.read_examples
start = time.process_time()
examples = read(sys.argv[2], load(sys.argv[1]), max_length=8192)
print(time.process_time() - start, sum(int(example.mask.sum()) for example in examples))
"""
PEER = """
import json, sys, time, transformers
load = transformers.AutoTokenizer.from_pretrained
start, learned = time.process_time(), 0
encode = load(sys.argv[1]).apply_chat_template
for line in open(sys.argv[2]):
    messages = json.loads(line)["messages"]
    for at in range(1, len(messages), 2):
        prompt = encode(messages[:at], add_generation_prompt=True)["input_ids"]
        learned += len(encode(messages[: at + 1])["input_ids"]) - len(prompt) - 1
print(time.process_time() - start, learned)
"""


def write_rows(problems: list[dict[str, str]], path: Path, rows: int, turns: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            chosen = (problems[(row * turns + turn) % len(problems)] for turn in range(turns))
            messages = [
                {"role": role, "content": problem[key]}
                for problem in chosen
                for role, key in (("user", "question"), ("assistant", "answer"))
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def timed(python: str, script: str, path: Path) -> tuple[float, int]:
    """Returns CPU seconds, and the count of learned tokens."""
    command = [python, "-c", script, MODEL, str(path)]
    seconds, learned = subprocess.check_output(command, stderr=subprocess.DEVNULL).split()
    return float(seconds), int(learned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers")
    options = parser.parse_args()
    lines = (options.data / "gsm8k-train.jsonl").read_text().splitlines()
    problems = list(map(json.loads, lines))
    with tempfile.TemporaryDirectory() as scratch:
        for rows, turns in ((200, 1), (20_000, 1), (1_000, 8)):
            write_rows(problems, path := Path(scratch) / "rows.jsonl", rows, turns)
            ours, learned = timed(sys.executable, OURS, path)
            line = f"{rows:,} rows of {turns} turns: {ours:.2f} s, {learned:,} tokens learned"
            if options.peers:
                theirs, learned = timed(options.peers, PEER, path)
                line += f"; transformers {theirs:.2f} s, {learned:,}; ratio {theirs / ours:.1f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
