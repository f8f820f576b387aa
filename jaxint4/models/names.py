"""The paths of a model's weights, and their names in transformers' checkpoints."""

import dataclasses
from typing import Literal

from jaxint4.core.trees.quantizing import EXPERTS
from jaxint4.models.stages import attention, experts, mlp

EMBEDDING, HEAD, PER_LAYER_EMBEDDING = TABLES = "embed_tokens", "lm_head", "embed_tokens_per_layer"
LINEARS = attention.LINEARS + mlp.LINEARS + EXPERTS
# vLLM joins each of these layers to the one named here, so the two need the same format.
JOINED_BY_SERVERS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
# Tensors that are no module's weight. They keep their own type, which is often float32.
PLAIN_TENSORS = (
    *("sinks", "router_bias", "choice_bias", "conv_bias", "A_log", "dt_bias"),
    *("layer_scalar", "router_scale", "expert_scales"),
)
_IN_ATTENTION = (
    *(*attention.LINEARS, *attention.NORMS, "qkv_proj", "sinks"),
    *("q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"),
)
_PLACES = {
    **{name: f"self_attn.{name}" for name in _IN_ATTENTION},
    **{name: f"mlp.{name}" for name in (*mlp.LINEARS, "gate_up_proj", "experts")},
    experts.ROUTER: "mlp.gate",
}


@dataclasses.dataclass(frozen=True)
class Names:
    """A family's names in its files.

    Attributes:
        renamed: Pairs of our name and its place within a layer, where that is not the usual one.
        renamed_in_recurrent: Those for the `recurrent` layers alone.
        stacks: How files hold experts. "split" is a module for each matrix, "stacked" is one
            tensor [experts, out, in], and "inputs first" is [experts, in, out]. A "split" family's
            files are read in the stacked form too.
        unused: Regular expressions for the tensors that files may hold and the model never reads.
        prefix, head: They differ in a checkpoint that has other towers beside the text model.

    Example:
        >>> Names().tensor("layers/3/q_proj/kernel")
        'model.layers.3.self_attn.q_proj.weight'
    """

    renamed: tuple[tuple[str, str], ...] = ()
    renamed_in_recurrent: tuple[tuple[str, str], ...] = ()
    recurrent: frozenset[int] = frozenset()
    stacks: Literal["split", "stacked", "inputs first"] = "split"
    unused: tuple[str, ...] = ()
    prefix: str = "model."
    head: str = HEAD

    def tensor(self, path: str) -> str:
        if is_stack(path):
            return self.module(path) + "_bias" * path.endswith("bias")
        if is_plain_tensor(path):
            return self.module(path)
        return f"{self.module(path)}.{'bias' if path.endswith('/bias') else 'weight'}"

    def module(self, path: str) -> str:
        """Returns the name of the module that holds a weight; for a stack, of its tensor."""
        places = _PLACES | dict(self.renamed)
        if not path.startswith("layers/"):
            return self.head if path == HEAD else self.prefix + places.get(path, path)
        index, name = place_of(path)
        places |= dict(self.renamed_in_recurrent if index in self.recurrent else ())
        if name.startswith("experts") and name not in places:
            places[name] = f"{places['experts']}.{name[len('experts_') :]}"
        return f"{self.prefix}layers.{index}.{places.get(name, name)}"

    def is_transposed(self, path: str) -> bool:
        """Whether files hold this weight with its last two axes swapped."""
        return path.endswith("kernel") and not (is_stack(path) and self.stacks == "inputs first")

    def stored_shape(self, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed(path) else shape


def path_in(block: int, name: str) -> str:
    return f"layers/{block}/{name}"


def kernel_path(block: int, layer: str) -> str:
    return path_in(block, f"{layer}/kernel")


def place_of(path: str) -> tuple[int, str]:
    """Returns the block and the layer or norm that a weight belongs to."""
    _, index, name, *_ = path.split("/")
    return int(index), name


def is_stack(path: str) -> bool:
    """Whether this is the kernel or the bias of a layer's experts."""
    return path.startswith("layers/") and place_of(path)[1] in EXPERTS


def is_plain_tensor(path: str) -> bool:
    return path.rpartition("/")[2] in PLAIN_TENSORS


def is_linear(module: str) -> bool:
    """Whether a matrix's module in transformers is a linear layer other than the head."""
    return not module.endswith(TABLES)


def expert_paths(path: str, expert: int) -> list[str]:
    """The paths of one expert's matrices in files that split a stack, in the stack's order."""
    index, name = place_of(path)
    layers = mlp.LINEARS[:2] if name == experts.GATE_UP else mlp.LINEARS[2:]
    return [kernel_path(index, f"experts.{expert}.{layer}") for layer in layers]
