"""`jaxint4 finetune`."""

import functools
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
from typer import Argument, Option

from jaxint4.checkpoints import adapter
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.folder import own_entries
from jaxint4.checkpoints.loading import load_base
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.saving import write_adapter
from jaxint4.cli import options
from jaxint4.cli.commands.merge import merge_into
from jaxint4.cli.console import note, progress_bar, show, show_json
from jaxint4.cli.devices import open_mesh
from jaxint4.core.checks import local_path
from jaxint4.core.formats.format import NF4
from jaxint4.core.trees.adapters import add_lora
from jaxint4.data.batches import Batches, pack_all
from jaxint4.data.examples import read_examples, split
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.train.run_folder import check_run_folder, holds_run, newest_checkpoint


def finetune(
    name: options.ModelName,
    data: options.DataFile,
    out: Annotated[Path, Argument(metavar="OUT", help="The adapter's folder.")],
    columns: options.Columns,
    steps: Annotated[int | None, Option(min=1, help="By default, as --epochs needs.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data; by default 1.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in one step.")] = 8,
    learning_rate: Annotated[float, Option(help="Adam's peak learning rate.")] = 2e-4,
    schedule: Annotated[
        Literal["constant", "cosine"], Option(help="Only a constant run can be resumed for longer.")
    ] = "constant",
    rank: Annotated[int, Option(min=1, help="The LoRA rank.")] = 16,
    alpha: Annotated[float | None, Option(help="By default, twice the rank.")] = None,
    rank_stabilized: Annotated[
        bool, Option("--rank-stabilized", help="Scale by alpha over the rank's square root.")
    ] = False,
    dropout: Annotated[float, Option(help="Dropout on the adapters' inputs.")] = 0.0,
    layers: Annotated[list[str] | None, Option(metavar="GLOB", help="Adapt only these.")] = None,
    max_length: options.MaxLength = None,
    held_out: Annotated[
        int | None, Option(min=0, help="Validation examples; by default 5%, up to 200.")
    ] = None,
    checkpoint_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 50,
    remat: Annotated[bool | None, Option(help="Recompute activations to save memory.")] = None,
    seed: Annotated[
        int, Option(min=0, max=2**63 - 1, help="For initialization, shuffling and dropout.")
    ] = 0,
    resume: Annotated[bool, Option("--resume", help="Resume the run in OUT.")] = False,
    merge: Annotated[Path | None, Option(metavar="DIR", help="Write a merged model too.")] = None,
    force: Annotated[bool, Option("--force", help="Replace what OUT and DIR hold.")] = False,
    mesh: options.Mesh = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Train adapters on a 4-bit base. A float model is rounded to NF4 first."""
    from jaxint4.train.trainer import Trainer  # Optax is slow to import

    if not 0 < learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be positive and finite, got {learning_rate}.")
    if steps and epochs:
        raise ValueError("Give --steps or --epochs, not both.")
    out, merge = local_path(out), merge and local_path(merge)
    if local_path(data).resolve().is_relative_to(out.resolve()):
        raise ValueError(f"{data} lies in OUT, which is made to be shared. Choose another folder.")
    source = locate(name, revision=revision)
    _check_outs(out, merge, source, resume, force)

    devices = open_mesh(mesh)
    limit = options.length_limit(files := source.files(), max_length)
    with progress_bar(f"Reading {data}"):
        examples = read_examples(data, Tokenizer(files), *columns, max_length=limit)
    count = min(len(examples) // 20, 200) if held_out is None else held_out
    training, validation = split(examples, count)
    batches = Batches(training, batch_size, steps=steps, epochs=epochs or 1, seed=seed)
    note(f"{len(training):,} examples and {len(validation):,} held out; {batches.steps:,} steps")
    with progress_bar(f"Loading {name}") as progress:
        base = load_base(source, NF4, mesh=devices, progress=progress)
    base.check_tokens([[max(example.tokens.max() for example in examples)]])
    choices: dict[str, Any] = {"rank_stabilized": rank_stabilized, "dropout": dropout}
    model = add_lora(
        base, rank, alpha, key=jax.random.key(seed), layers=layers or "kernel", **choices
    )

    trainer = Trainer(
        model,
        _optimizer(learning_rate, schedule, batches.steps),
        checkpoint_dir=out,
        checkpoint_every=checkpoint_every,
        remat=remat,
        seed=seed,
        progress=True,
        settings={
            "learning rate": learning_rate,
            "schedule": schedule == "cosine" and batches.steps,
        },
        resume=resume,
    )
    write = functools.partial(
        write_adapter, folder=out, base=adapter.record(model, source), source=source, overwrite=True
    )
    try:
        model = trainer.fit(
            batches,
            held_out=pack_all(validation) if validation else None,
            evaluate_every=max(100, batches.steps // 10),
            # Replace an earlier run's adapter at once, or it could be mistaken for this run's.
            on_checkpoint=write if own_entries(out) else None,
        )
    except KeyboardInterrupt:
        if saved := newest_checkpoint(out):
            note(f"Stopped, with a checkpoint at {saved.name}. Add --resume to go on.")
        raise
    write(model)

    first, last = trainer.history[0], trainer.history[-1]
    result = {
        "out": str(out),
        "steps": last["step"],
        "examples": len(training),
        "held_out": len(validation),
        "cut": examples.cut,
        "dropped": examples.dropped,
        "loss": last.get("loss"),
        "held_out_loss_before": first.get("held_out_loss"),
        "held_out_loss": last.get("held_out_loss"),
    }
    if not as_json:
        show(f"Wrote {out}: {last['step']:,} steps, {examples.cut} cut, {examples.dropped} dropped")
        if validation:
            show(f"Held-out loss: {first['held_out_loss']:.4f} -> {last['held_out_loss']:.4f}")
    if merge:
        result["merge"] = merge_into(
            merge, model, str(source), training, validation or None, force, as_json
        )
    if as_json:
        show_json(result)


def _check_outs(out: Path, merge: Path | None, source: Source, resume: bool, force: bool) -> None:
    if holds_run(out) and not (resume or force):
        raise FileExistsError(
            f"{out} holds a run. Go on with --resume, or start again with --force."
        )
    if merge and merge.resolve() == out.resolve():
        raise ValueError("--merge needs a folder other than OUT.")
    # Resuming replaces the run's own adapter, and no other checkpoint.
    is_own = holds_run(out) and (native.kind_of(out) == adapter.KIND or not own_entries(out))
    check_run_folder(out, resume)
    options.check_out(out, force or is_own, source)
    if merge:
        options.check_out(merge, force, source)


def _optimizer(rate: float, schedule: str, steps: int) -> Any:
    import optax

    warm = round(0.03 * steps)
    rates = {
        "constant": optax.constant_schedule(rate),
        "cosine": optax.warmup_cosine_decay_schedule(rate / (warm + 1), rate, warm, steps),
    }
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rates[schedule]))
