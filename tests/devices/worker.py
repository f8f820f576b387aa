"""One of two training processes: `python -m tests.devices.worker BASE OUT first|again`."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxint4 as j4
from jaxint4.checkpoints.files.tensors import Tensors
from jaxint4.cli.devices import open_mesh
from jaxint4.core.arrays.sharding import to_host
from jaxint4.data.batches import pack
from jaxint4.data.examples import Example
from tests.devices.models import FORMAT, TOKENS

STEPS = 4


def batches(fatal=None):
    for index in range(2 * STEPS):
        if index == fatal and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        tokens = np.int32(np.roll(TOKENS.ravel(), index)[: 12 + index])
        yield pack([Example(tokens, np.ones(len(tokens), bool))], 32)


def train(model, folder, fatal=None):
    options = {"checkpoint_dir": folder, "checkpoint_every": 2, "accumulate": 2, "dtype": "float32"}
    trainer = j4.Trainer(model, optax.adam(1e-2), **options)
    trained = trainer.fit(batches(fatal))
    factors = [to_host(leaf).tolist() for leaf in jax.tree.leaves(j4.partition(trained)[0])]
    return trained, {"losses": [step["loss"] for step in trainer.history[1:]], "factors": factors}


def adapted(base, mesh=None):
    model = j4.load(base, format=FORMAT, mesh=mesh)
    return j4.add_lora(model, 2, layers=["v_proj", "down_proj"], compute_dtype="float32")


def main(base, out, run):
    read, part = [], Tensors.part
    Tensors.part = lambda *args: read.append(part(*args)) or read[-1]
    mesh = open_mesh("data=2")
    model = adapted(base, mesh)
    report = out / f"{run}-{jax.process_index()}.json"
    if run == "first":
        _, unbroken = train(model, None)
        report.write_text(json.dumps(unbroken | {"read": sum(piece.nbytes for piece in read)}))
        train(model, out / "run", fatal=6)
    trained, resumed = train(model, out / "run")
    j4.save(trained, out / "model")
    again = j4.load(out / "model", mesh=j4.make_mesh(model=2))
    answer = j4.generate(again, j4.load_tokenizer(base), "Hi", 4)
    report.write_text(json.dumps(resumed | {"answer": answer}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
