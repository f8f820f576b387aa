"""The paths of a model's weights, and their names in transformers' checkpoints."""

from jaxint4.models import attention, mlp

EMBEDDING, HEAD = TABLES = ("embed_tokens", "lm_head")
LINEARS = attention.LINEARS + mlp.LINEARS
_MODULES = {
    **dict.fromkeys(attention.LINEARS + attention.NORMS, "self_attn."),
    **dict.fromkeys(mlp.LINEARS, "mlp."),
}
# vLLM joins each of these layers to the one named here, so the two need the same format.
JOINED_BY_SERVERS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def path_in(block: int, name: str) -> str:
    return f"layers/{block}/{name}"


def kernel_path(block: int, layer: str) -> str:
    return path_in(block, f"{layer}/kernel")


def place_of(path: str) -> tuple[int, str]:
    """Returns the block and the layer or norm that a weight belongs to."""
    _, index, name, *_ = path.split("/")
    return int(index), name


def is_linear(module: str) -> bool:
    """Whether a module's name in transformers is that of a block's linear layer."""
    return module.rpartition(".")[2] in LINEARS


def tensor_name(path: str) -> str:
    """Returns transformers' name for a weight.

    Example:
        >>> tensor_name("layers/3/q_proj/kernel")
        'model.layers.3.self_attn.q_proj.weight'
    """
    return f"{module_name(path)}.{'bias' if path.endswith('bias') else 'weight'}"


def module_name(path: str) -> str:
    """Returns transformers' name for the module that holds a weight."""
    if not path.startswith("layers/"):
        return path if path == HEAD else f"model.{path}"
    index, module = place_of(path)
    return f"model.layers.{index}.{_MODULES.get(module, '')}{module}"
