from hmlp.ops.compose import sum_of_products
from hmlp.problem.vector_sinks import Weigh


def weighed(problem, weights, out):
    """The problem that adds up its values times the weights."""
    algebra = problem.algebra._replace(reduce=sum_of_products(weights.dtype))
    return problem._replace(algebra=algebra, sink=Weigh((weights,), (out,)))
