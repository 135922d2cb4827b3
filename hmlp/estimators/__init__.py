"""Estimators that take the place of their scikit-learn namesakes."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "hmlp.estimators needs scikit-learn; install hmlp with its extra, hmlp[sklearn]", name=error.name
    ) from error

from hmlp.estimators.density import KernelDensity
from hmlp.estimators.neighbors import KNeighborsTransformer
from hmlp.estimators.ridge import KernelRidge

__all__ = ["KNeighborsTransformer", "KernelDensity", "KernelRidge"]
