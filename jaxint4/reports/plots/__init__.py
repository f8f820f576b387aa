"""The report's plots. Each returns a Matplotlib `Figure` that is not registered with pyplot."""

from jaxint4.reports.plots.errors import group_sizes, weights
from jaxint4.reports.plots.layers import damage, damage_map, outlier_layers, outliers
from jaxint4.reports.plots.sizes import bits, context, memory

__all__ = [
    "bits",
    "context",
    "damage",
    "damage_map",
    "group_sizes",
    "memory",
    "outlier_layers",
    "outliers",
    "weights",
]
