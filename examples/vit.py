"""Quantizes a pretrained vision transformer, written as ordinary Flax, and measures what it loses.

    uv run --with scikit-image --with scikit-learn python examples/vit.py [PHOTO ...]

Crops of every other photograph calibrate it, and new crops of all of them measure it. By default
the photographs are those that come with scikit-image and scikit-learn.
"""

import argparse
import importlib.util
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxint4 as j4

MODEL = "google/vit-base-patch16-224"
WIDTH, HEADS, DEPTH = 768, 12, 12
PHOTOS = {
    "skimage": "data/astronaut.png data/camera.png data/brick.png data/chelsea.png "
    "data/clock_motion.png data/coffee.png data/grass.png data/coins.png data/ihc.png "
    "data/gravel.png data/motorcycle_left.png data/rocket.jpg data/retina.jpg data/moon.png",
    "sklearn": "datasets/images/china.jpg datasets/images/flower.jpg",
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x += nn.MultiHeadAttention(HEADS, name="attention")(nn.LayerNorm(1e-12, name="before")(x))
        hidden = nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm(1e-12, name="after")(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(hidden, approximate=False)), None


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(WIDTH, (16, 16), 16, name="patches")(images).reshape(len(images), -1, WIDTH)
        first = self.param("first", nn.initializers.zeros, (1, 1, WIDTH))
        x = jax.numpy.concatenate([first.repeat(len(x), 0), x], 1)
        x += self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        blocks = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=DEPTH)
        x, _ = blocks(name="blocks")(x, None)
        return nn.Dense(1000, name="head")(nn.LayerNorm(1e-12, name="norm")(x[:, 0]))


def pretrained() -> dict[str, Any]:
    """Reads PyTorch's tensors into Flax's names and shapes."""
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(name: str, inputs: tuple[int, ...] = (), outputs: tuple[int, ...] = (-1,)) -> Any:
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"].reshape(outputs)
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        weight = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
        return {"kernel": weight.reshape(*(inputs or weight.shape[:-1]), *bias.shape), "bias": bias}

    def block(at: str) -> Any:
        heads = (HEADS, WIDTH // HEADS)
        names = ("query", "key", "value")
        attention = {name: layer(f"{at}.attention.attention.{name}", (), heads) for name in names}
        return {
            "attention": attention | {"out": layer(f"{at}.attention.output.dense", heads)},
            "before": layer(f"{at}.layernorm_before"),
            "after": layer(f"{at}.layernorm_after"),
            "up": layer(f"{at}.intermediate.dense"),
            "down": layer(f"{at}.output.dense"),
        }

    blocks = [block(f"vit.encoder.layer.{index}") for index in range(DEPTH)]
    params = {
        "patches": layer("vit.embeddings.patch_embeddings.projection"),
        "first": tensors["vit.embeddings.cls_token"],
        "positions": tensors["vit.embeddings.position_embeddings"],
        "blocks": jax.tree.map(lambda *layers: np.stack(layers), *blocks),
        "norm": layer("vit.layernorm"),
        "head": layer("classifier"),
    }
    return jax.device_put({"params": params})


def crops(path: Path, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns random squares of a photograph, as [count, 224, 224, 3] between -1 and 1."""
    image, found = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), []
    for _ in range(count):
        side = rng.uniform(0.4, 1) * min(image.size)
        left, top = (rng.uniform(0, size - side) for size in image.size)
        box = (left, top, left + side, top + side)
        found.append(image.resize((224, 224), Image.Resampling.BILINEAR, box))
    return np.array(found, np.float32) / 127.5 - 1


def bundled_photos() -> list[Path]:
    specs = {package: importlib.util.find_spec(package) for package in PHOTOS}
    return [
        Path(spec.origin).parent / name
        for package, spec in specs.items()
        if spec and spec.origin
        for name in PHOTOS[package].split()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--methods", nargs="+", default=["nearest", "awq", "gptq", "best"])
    parser.add_argument("--crops", type=int, default=16, help="of each photograph, to measure on")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if len(photos := options.photos or bundled_photos()) < 2:
        parser.error("name two or more photographs, or install scikit-image and scikit-learn")
    batches = [crops(path, 4, rng) for path in photos[::2]]
    validation = [crops(path, options.crops, rng) for path in photos]

    params, apply = pretrained(), j4.fuse(ViT().apply, strict=True)

    def predict(params: Any) -> np.ndarray:
        return np.stack([nn.log_softmax(apply(params, images)) for images in validation])

    wanted = predict(params)
    for method in options.methods:
        start = time.process_time()
        if method == "nearest":
            small = j4.quantize(params, j4.INT4, fn=ViT().apply, args=(batches[0],))
        else:
            small = j4.calibrate(params, j4.INT4, batches, method, fn=ViT().apply)
        seconds, found = time.process_time() - start, predict(small)
        kl = np.asarray(optax.losses.kl_divergence_with_log_targets(found, wanted))
        seen, unseen = (
            f"{x.mean():.4f} ± {x.std() / x.size**0.5:.4f}" for x in (kl[::2], kl[1::2])
        )
        agreement = (found.argmax(-1) == wanted.argmax(-1)).mean()
        megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(small)) / 1e6
        print(
            f"{method:8} KL {seen} on the calibration's photographs and {unseen} on the others, "
            f"top-1 agreement {agreement:.1%}, {megabytes:.1f} MB, {seconds:.0f} s of CPU time",
            flush=True,
        )


if __name__ == "__main__":
    main()
