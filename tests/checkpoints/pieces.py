"""Run by `test_pieces.py`, with a folder to write in."""

import dataclasses
import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxint4 as j4
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import Split, is_quantized
from jaxint4.core.trees.leaves import map_weights
from jaxint4.models.decoder import build_model
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files

SIZES = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 256)
CONFIG = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}


def main(root):
    rng, mesh, cuts, cut = np.random.default_rng(0), j4.make_mesh(2, 2), [], Piece.of
    Piece.of = lambda piece, *rest: cuts.append(piece) or cut(piece, *rest)
    warnings.filterwarnings("ignore", "vLLM")

    def shuffled(path, weight):
        order = rng.permutation(256).astype(np.int32)
        return dataclasses.replace(weight, order=order) if "down_proj" in path else weight

    files = Files((("config.json", json.dumps(CONFIG).encode()),))
    floats = build_model(
        parse_config(CONFIG), lambda _, shape: np.float16(rng.normal(size=shape)), "float32", files
    )
    int4, nf4 = (j4.quantize(floats, j4.Format(grid, 32)) for grid in ("int4", "nf4"))
    models = {"gptq": map_weights(shuffled, int4), "bitsandbytes": nf4}
    for layout, model in (models | {"awq": int4, "compressed-tensors": int4}).items():
        j4.save(model, root / layout, layout)
        whole = j4.load(root / layout)
        cuts.clear()
        found = j4.load(root / layout, mesh=mesh)
        assert Piece((1, 2), (1, 2)) in cuts and Piece() not in cuts
        assert found.layers[0].down_proj.kernel.split == Split(("model",), ("data",))
        for ours, wanted in zip(
            *(jax.tree.leaves(x, is_quantized) for x in (found, whole)), strict=True
        ):
            assert ours.shape == wanted.shape
            for a, b in zip(*map(jax.tree.leaves, (ours, wanted)), strict=True):
                assert a.ndim == 1 or a.addressable_shards[0].data.size * 4 == a.size
                np.testing.assert_array_equal(np.float64(a), np.float64(b))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
