"""Transformers' names for a model's weights."""

_MLP = ("gate_proj", "up_proj", "down_proj")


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
        return path if path == "lm_head" else f"model.{path}"
    _, index, module, *_ = path.split("/")
    parent = "mlp." if module in _MLP else "" if module.endswith("layernorm") else "self_attn."
    return f"model.layers.{index}.{parent}{module}"
