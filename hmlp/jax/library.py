"""What the shared code needs to know of JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from hmlp.gradients.spellings import ACTIVATIONS, NUMPY, SOFTMAX, SPECIAL, by_identity, detached, gelu
from hmlp.jax import autodiff

_MORE_OF_NUMPY = "angle array asarray astype cbrt equal fabs float_power interp invert max min mod power rint std var"

_FUNCTIONS = by_identity(
    [
        (jnp, NUMPY | {name: getattr(np, name) for name in _MORE_OF_NUMPY.split()}),
        (jnp, {"nan_to_num": np.nan_to_num, "float32": np.float32, "float64": np.float64}),
        (jnp.linalg, {"norm": np.linalg.norm, "vector_norm": np.linalg.vector_norm, "cross": np.cross}),
        (jax.scipy.special, SPECIAL | SOFTMAX),
        (jax.nn, ACTIVATIONS | SOFTMAX | {"softplus": lambda x: np.logaddexp(x, 0), "gelu": gelu}),
        (jax.lax, {"rsqrt": lambda x: 1 / np.sqrt(x), "select": np.where, "stop_gradient": detached}),
    ]
)


class Jax:
    xp: Any = jnp
    functions, methods = _FUNCTIONS, dict[str, Callable[..., Any]]()
    apply = staticmethod(autodiff.apply)

    def is_tensor(self, value: Any) -> bool:
        return type(value).__module__.startswith("jax") and isinstance(value, jax.Array)

    def is_function(self, value: Any) -> bool:
        return id(value) in _FUNCTIONS or str(getattr(value, "__module__", "")).partition(".")[0] == "jax"

    def is_recording(self) -> bool:
        return True

    def layers(self, function: Any) -> Sequence[Any]:
        return ()

    def watching(self, r: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def is_weak(self, tensor: Any) -> bool:
        return jax.typeof(tensor).weak_type

    def readable(self, tensor: Any, name: str) -> tuple[Any, np.dtype]:
        tensor = tensor.astype(jnp.float32) if tensor.dtype == jnp.bfloat16 else tensor
        if not isinstance(tensor.dtype, np.dtype) or tensor.dtype.kind not in "biufc" or tensor.dtype.isbuiltin != 1:
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to a bool, integer, float or complex dtype")
        return tensor, tensor.dtype

    def numpy_dtype(self, dtype: Any) -> Any:
        return dtype

    def of_numpy(self, array: np.ndarray) -> Any:
        with jax.default_device(jax.devices("cpu")[0]):  # It is then not committed to the CPU.
            return jax.device_put(array)

    def together(self, tensors: Sequence[Any]) -> list[Any]:
        """JAX itself moves those that are not committed."""
        return list(tensors)

    def device_of(self, tensor: Any) -> str | None:
        if isinstance(tensor, jax.core.Tracer) or not tensor.committed:
            return None
        device = autodiff.device_of(tensor)
        return "cpu" if device.platform == "cpu" else str(device)

    def constant(self, tensor: Any, name: str) -> np.ndarray:
        if isinstance(tensor, jax.core.Tracer):
            raise TypeError(
                f"{name} is traced, but must be a constant: it has no gradient, and shapes what is compiled"
            )
        return np.asarray(tensor)

    def held(self, dtype: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(dtype)

    def split(self, tensor: Any, sizes: Sequence[int]) -> Sequence[Any]:
        return jax.lax.split(tensor, sizes)

    def narrowed(self, tensor: Any) -> Any:
        return tensor.astype(jnp.bfloat16)


LIBRARY = Jax()
