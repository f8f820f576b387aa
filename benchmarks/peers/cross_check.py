"""The PyTorch half of `benchmarks/cross_check.py`: loads each export in a folder, and compares.

Most of these loaders compute in 16 bits, so the limit on the KL is a multiple of what bfloat16
costs the same model in jaxint4. A wrong nibble order, zero point or scale is an error of 10% or
more in the weights.
"""

import contextlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1", "TQDM_DISABLE": "1"}

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GPTQConfig

WEIGHT_LIMIT, KL_MULTIPLE = 0.01, 20
PACKAGES = "torch", "transformers", "peft", "gptqmodel", "compressed-tensors", "bitsandbytes"


def settings_of(folder: Path) -> dict:
    path = folder / "config.json"
    return json.loads(path.read_text()).get("quantization_config", {}) if path.exists() else {}


def backend_for(folder: Path) -> str:
    """The CPU kernel that gptqmodel prefers has no scale per channel, whoever wrote the file."""
    return "torch" if settings_of(folder).get("group_size") == -1 else "auto"


def with_transformers(folder: Path) -> torch.nn.Module:
    options = {"device_map": "cpu", "output_loading_info": True}
    if (backend := backend_for(folder)) != "auto":
        options["quantization_config"] = GPTQConfig(4, backend=backend)
    model, info = AutoModelForCausalLM.from_pretrained(folder, **options)
    if problems := {key: value for key, value in info.items() if value}:
        raise ValueError(problems)
    return model


def with_gptqmodel(folder: Path) -> torch.nn.Module:
    from gptqmodel import GPTQModel

    return GPTQModel.load(str(folder), device="cpu", backend=backend_for(folder)).model


def with_compressed_tensors(folder: Path) -> torch.nn.Module:
    """Its own decompression, in float32."""
    model = torch.nn.Module.float(AutoModelForCausalLM.from_pretrained(folder))
    model.hf_quantizer.compressor.decompress_model(model)
    return model


def with_bitsandbytes(folder: Path) -> torch.nn.Module:
    """Its own dequantization, in float32."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    tensors = load_file(folder / "model.safetensors")
    for name in [key.removesuffix(".absmax") for key in tensors if key.endswith("weight.absmax")]:
        parts = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        state = QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        tensors[name] = dequantize_4bit(tensors[name], state)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(tensors, strict=False)
    return model


def with_peft(folder: Path) -> torch.nn.Module:
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder, device_map="cpu").base_model.model


def loaders(folder: Path) -> list[Callable[[Path], torch.nn.Module]]:
    if (folder / "adapter_config.json").exists():
        return [with_transformers, with_peft]
    own = {
        "gptq": [with_gptqmodel],
        "awq": [with_gptqmodel],
        "compressed-tensors": [with_compressed_tensors],
        "bitsandbytes": [with_bitsandbytes],
    }
    return [with_transformers, *own.get(settings_of(folder).get("quant_method"), [])]


@torch.no_grad()
def compare(model: torch.nn.Module, expected: dict[str, torch.Tensor]) -> list[float]:
    """Returns the worst relative error of a weight, the KL, bfloat16's, and a logit's error."""
    wanted, logits = expected.pop("logits"), model.eval()(expected.pop("tokens")).logits.float()
    ours, others = wanted.log_softmax(-1), (logits, expected.pop("rounded"))
    kls = [(ours.exp() * (ours - x.log_softmax(-1))).sum(-1).mean() for x in others]
    dtype, errors = model.get_input_embeddings().weight.dtype, []
    for name, weight in expected.items():  # the identity draws the weight out of their own kernel
        rows = model.get_submodule(name)(torch.eye(len(weight) + 1, len(weight), dtype=dtype)[None])
        errors.append(
            ((rows[0, :-1].float() - rows[0, -1].float()) - weight).norm() / weight.norm()
        )
    return [float(x) for x in (torch.stack(errors).max(), *kls, (logits - wanted).abs().max())]


def main() -> None:
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES))
    failed = False
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        for loader in loaders(folder):
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    found = compare(loader(folder), load_file(folder / "expected.safetensors"))
                agrees = found[0] < WEIGHT_LIMIT and found[1] < KL_MULTIPLE * found[2]
                result = "weights {:.1e}  KL {:.1e} ({:.1e})  logits {:.1e}".format(*found)
            except Exception as error:
                agrees, result = False, f"{type(error).__name__}: {error}"[:300]
            failed |= not agrees
            verdict, name = "agrees" if agrees else "FAILS ", loader.__name__.removeprefix("with_")
            print(f"{verdict} {folder.name:48} {name:19} {result}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
