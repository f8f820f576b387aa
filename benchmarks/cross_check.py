"""Writes every layout, and has the other tools load each and compare it with what we compute.

    python benchmarks/cross_check.py --peers LOADERS/bin/python MODEL...

A float MODEL is quantized in each case below. One that is quantized already is written, as it is,
in each layout that holds it. See `benchmarks/peers/loaders.txt` for the environment.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jaxint4 as j4
from jaxint4.checkpoints.foreign import packed
from jaxint4.checkpoints.foreign.formats import format_for
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.models.names import Names

TEXT = "The lighthouse keeper wrote down 17 ships, then: def count(ships): return len(ships)"
SKIP = "layers/0/down_proj"
# Each name's layout, format, and layers to leave float.
CASES = {
    "gptq": ("gptq", j4.INT4, ()),
    "gptq-channel-skip": ("gptq", j4.Format(group_size=None), SKIP),
    "gptq-int8": ("gptq", j4.Format("int8"), ()),
    "awq": ("awq", j4.INT4, ()),
    "awq-32-skip": ("awq", j4.Format(group_size=32, symmetric=True), SKIP),
    "ct": ("compressed-tensors", j4.INT4, ()),
    "ct-channel-skip": ("compressed-tensors", j4.Format("int4", None, symmetric=True), SKIP),
    "nf4": ("bitsandbytes", j4.NF4, ()),
    "fp4-skip": ("bitsandbytes", j4.Format("fp4"), SKIP),
}
FURTHER = "gptq-asymmetric", "ct-mixed", "peft-nf4", "peft-tables", "dense"


def exports(model: j4.Model, names: list[str]) -> Iterator[tuple[str, str, j4.Model]]:
    if is_quantized(model.layers[0].q_proj.kernel):
        yield from ((layout, layout, model) for layout in packed.holders(model))
        return
    for name in names:
        try:
            yield name, *make(model, name)
        except ValueError as error:
            print(f"{name} is refused: {error}")


def make(model: j4.Model, name: str) -> tuple[str, j4.Model]:
    if name in CASES:
        layout, fmt, skip = CASES[name]
        fmt = format_for(layout, model.config, fmt, skip=skip)
        return layout, j4.quantize(model, fmt, skip=skip)
    if name == "ct-mixed":
        most = j4.quantize(model, j4.Format(group_size=32), skip="down_proj")
        return "compressed-tensors", j4.quantize(most, j4.Format("int8", symmetric=True))
    if name == "peft-nf4":
        some = j4.add_lora(j4.quantize(model, j4.NF4), 4, skip="q_proj")
        return "peft", trained(j4.add_lora(some, 8, 3, layers="q_proj", rank_stabilized=True))
    if name == "peft-tables":
        layers = ["embed_tokens", "lm_head", "layers/1/v_proj"]
        return "peft", trained(j4.add_lora(model, 4, layers=layers))
    return name.partition("-")[0], j4.quantize(model, j4.Format(group_size=32))


def trained(model: j4.Model) -> j4.Model:
    """Gives each adapter an update of about a tenth of its weight."""
    rng = np.random.default_rng(0)

    def fill(_: str, weight: j4.LoraArray) -> j4.LoraArray:
        if not isinstance(weight, j4.LoraArray):
            return weight
        size = (0.01 / weight.scale / weight.rank**0.5) ** 0.5
        a, b = (np.float32(rng.normal(0, size, x.shape)) for x in (weight.a, weight.b))
        return dataclasses.replace(weight, a=a, b=b)

    return jax.device_put(map_weights(fill, model))


def expected(model: j4.Model, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """The logits, also as bfloat16 gives them, and the last block's weights [inputs, outputs]."""
    last = f"layers/{len(model.layers) - 1}/"
    weights = {
        Names().module(leaf.names[0]): np.asarray(j4.dequantize(leaf.value, np.float32), np.float32)
        for leaf in named_leaves(model)
        if leaf.names[0].startswith(last) and leaf.value.ndim == 2
    }
    rounded = dataclasses.replace(j4.dequantize(model, jnp.bfloat16), dtype=np.dtype(jnp.bfloat16))
    logits = {"logits": np.asarray(model(tokens)), "rounded": np.asarray(rounded(tokens))}
    return weights | logits | {"tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--peers", required=True, help="The Python that has the other tools.")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *FURTHER])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "vLLM")
    with tempfile.TemporaryDirectory() as scratch:
        for location in options.models:
            model = j4.load(location)
            tokens = np.array([j4.load_tokenizer(location).encode(TEXT)], np.int64)
            for name, layout, made in exports(model, options.cases or [*CASES, *FURTHER]):
                folder = Path(scratch) / f"{Path(location).name}+{name}"
                j4.save(made, folder, layout)
                arrays = jax.tree.map(np.ascontiguousarray, expected(made, tokens))
                save_file(arrays, folder / "expected.safetensors")
        script = Path(__file__).parent / "peers" / "cross_check.py"
        sys.exit(subprocess.run([options.peers, script, scratch], check=False).returncode)


if __name__ == "__main__":
    main()
