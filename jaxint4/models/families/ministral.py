"""Ministral: Mistral, where each layer has a sliding window or none."""

from jaxint4.models.families import mistral

ARCHITECTURE = "MinistralForCausalLM"
DEFAULTS, config = mistral.DEFAULTS, mistral.config
