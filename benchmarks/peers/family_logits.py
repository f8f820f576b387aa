"""Writes what transformers makes of the tests' tiny model of each family.

uv run --with torch --with transformers python -m benchmarks.peers.family_logits
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.models import family_cases


def last_logits(family: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        family_cases.write(family, Path(folder))
        model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
    if any(loaded.values()):
        raise ValueError(f"transformers expects other tensors for {family}: {loaded}")
    return [
        round(x, 5) for x in model(torch.tensor(family_cases.TOKENS)).logits[0, -1, :8].tolist()
    ]


if __name__ == "__main__":
    found = {"transformers": transformers.__version__}
    found |= {family: last_logits(family) for family in family_cases.CONFIGS}
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in found.items())
    Path(family_cases.__file__).with_name("family_logits.json").write_text(f"{{\n{lines}\n}}\n")
