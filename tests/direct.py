"""Call a backend without Dynamo. On straight-line code Dynamo adds nothing but a third or more of the time."""

from torch import fx
from torch._dynamo import lookup_backend
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_unflatten


def compile_directly(function, backend):
    """The backend gets a graph of one call, which AOT autograd traces through. Each call compiles anew."""

    def run(*arguments):
        tensors, structure = tree_flatten(arguments)
        returned = []

        def flat_function(*tensors):
            results, result_structure = tree_flatten(function(*tree_unflatten(tensors, structure)))
            returned.append(result_structure)
            return results

        graph = fx.Graph()
        graph.output(graph.call_function(flat_function, tuple(graph.placeholder(f"x{i}") for i in range(len(tensors)))))
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        with tracing(TracingContext(mode)):
            compiled = lookup_backend(backend)(fx.GraphModule({}, graph), tensors)
        return tree_unflatten(compiled(*tensors), returned[0])

    return run
