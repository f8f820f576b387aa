"""Reading onto a mesh, where each process reads only what its own devices hold."""

from collections.abc import Callable, Mapping

import jax
from jax import Array, P
from jax.sharding import Mesh, NamedSharding

from jaxint4.checkpoints.names import tensor_name
from jaxint4.checkpoints.source import Source
from jaxint4.checkpoints.tensors import Tensors
from jaxint4.core.format import Format
from jaxint4.core.meshes import matrix_spec


def float_reader(
    source: Source,
    shapes: Mapping[str, tuple[int, ...]],
    formats: Mapping[str, Format | None],
    mesh: Mesh,
) -> Callable[[str], Array]:
    """Reads checked float files, cutting each matrix so that its pieces can be quantized alone."""
    tensors = Tensors(source)

    def read(path: str) -> Array:
        shape, turn = shapes[path], -1 if path.endswith("kernel") else 1
        spec = matrix_spec(path, shape, formats.get(path), mesh) if len(shape) == 2 else P()
        stored = jax.make_array_from_callback(
            shape[::turn],
            NamedSharding(mesh, P(*spec[::turn])),
            lambda index: tensors.part(tensor_name(path), index or ()),
        )
        return stored if turn == 1 else stored.T

    return read
