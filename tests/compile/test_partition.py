import operator
import random

import pytest
import torch
from torch import fx

import attnreg
from attnreg import RecordedDriver, partition
from attnreg._compile.stitch import stitch
from attnreg._graphs.capture import Capture
from tests.compile.support import OPS, SPLIT_OPS, copying, fill, pair

SIDE = 4
ALLOCATIONS = {torch.empty, torch.empty_like, "new_empty"}
KERNELS = {torch.tanh, operator.add, operator.matmul, "mul_", "copy_", torch.sort, torch.stack}


def random_graph(rng):
    """Square tensors through kernels, views, writes, tuples, allocations and split ops."""
    graph = fx.Graph()
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    ready, blank, tuples = [x], [], []
    function, method = graph.call_function, graph.call_method

    def pick():
        return rng.choice(ready[-4:])

    def into_blank(write):
        if blank:
            out = blank.pop(rng.randrange(len(blank)))
            write(rng.choice([out, method("t", (out,))]), pick())
            ready.append(out)

    def item():
        if tuples:
            ready.append(function(operator.getitem, (rng.choice(tuples), 0)))

    def stack():
        if pairs := [each for each in tuples if each.target is OPS.pair]:
            ready.append(function(operator.getitem, (function(torch.stack, (pairs[-1],)), 1)))

    moves = [
        lambda: ready.append(function(torch.tanh, (pick(),))),
        lambda: ready.append(function(operator.add, (pick(), rng.choice(ready)))),
        lambda: ready.append(function(operator.matmul, (pick(), weight))),
        lambda: ready.append(method("t", (pick(),))),
        lambda: ready.append(method("view", (pick(), method("size", (rng.choice(ready),))))),
        lambda: ready.append(method("mul_", (pick(), 0.5))),
        lambda: tuples.append(function(torch.sort, (pick(),))),
        lambda: tuples.append(method("chunk", (pick(), 1))),
        lambda: tuples.append(function(OPS.pair, (pick(),))),
        lambda: function(OPS.bump, (pick(),)),
        lambda: blank.append(function(torch.empty, (SIDE, SIDE))),
        lambda: blank.append(function(torch.empty_like, (pick(),))),
        lambda: blank.append(method("new_empty", (weight, method("size", (pick(),))))),
        lambda: into_blank(lambda *args: method("copy_", args)),
        *[lambda: into_blank(lambda *args: function(OPS.fill, args)), item] * 3,
        stack,
    ]
    for _ in range(rng.randrange(4, 30)):
        rng.choice(moves)()
    graph.output(tuple(rng.sample(ready, min(3, len(ready)))))
    return fx.GraphModule({}, graph)


def targets(piece):
    return {node.target for node in piece.module.graph.nodes if node.op.startswith("call_")}


def kinds(parts):
    return [piece.kind for piece in parts.pieces]


def check_replays(module, parts):
    """Capture, then replay twice with other inputs. Inputs may be written to as well."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(SIDE, SIDE, generator=generator) for _ in range(2)]
    with (
        torch.inference_mode(),
        Capture(RecordedDriver(), piecewise=True, stitched=True) as capture,
    ):
        results = stitch(parts, copying)(*inputs)
    assert capture.graphs == kinds(parts).count("graph")
    for _ in range(2):
        copies = [each.normal_(generator=generator).clone() for each in inputs]
        with torch.inference_mode():
            for item in capture.program:
                item()
        torch.testing.assert_close((results, inputs), (module(*copies), copies))
    return capture


def split(module):
    module = module if isinstance(module, fx.GraphModule) else fx.symbolic_trace(module)
    inputs = [torch.zeros(SIDE, SIDE) for _ in range(2)]
    return module, partition(module, inputs, split_ops=SPLIT_OPS)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_keep_their_results_and_obey_the_rules(seed):
    module = random_graph(random.Random(seed))
    code = module.code
    _, parts = split(module)
    assert str(module.graph.python_code("self").src) == code

    for piece in parts.pieces:
        assert bool(targets(piece) & KERNELS) == (piece.kind == "graph")
        assert piece.kind == "eager" or not targets(piece) & set(SPLIT_OPS)
        assert piece.kind != "eager" or not targets(piece) & ALLOCATIONS
        assert all(isinstance(value, torch.Tensor | int) for value in piece.example_inputs)
    assert all(map(operator.ne, kinds(parts), kinds(parts)[1:]))

    x, weight = torch.randn(2, SIDE, SIDE)
    torch.testing.assert_close(parts.module(x.clone(), weight), module(x.clone(), weight))
    check_replays(module, parts)


def test_a_lone_allocation_joins_the_graph_before_it():
    def model(x, weight):
        hidden = x @ weight
        OPS.bump(hidden)
        out = torch.empty_like(hidden)
        OPS.fill(out, hidden)
        return out @ weight

    module, parts = split(model)
    assert kinds(parts) == ["graph", "eager", "graph"]
    assert torch.empty_like in targets(parts.pieces[0])
    assert targets(parts.pieces[1]) == {OPS.bump, OPS.fill}
    assert not check_replays(module, parts).buffers


def test_an_allocation_that_cannot_move_is_made_once_with_no_graph():
    def model(x, weight):
        hidden = OPS.pair(x @ weight)[0]
        out = torch.empty_like(hidden)
        OPS.fill(out, hidden)
        return out @ weight

    module, parts = split(model)
    assert kinds(parts) == ["graph", "eager", "allocation", "eager", "graph"]
    capture = check_replays(module, parts)
    (buffer,), (_, _, second_op, _) = capture.buffers, capture.program
    assert second_op.args[0].data_ptr() == buffer.data_ptr()


def test_a_reshape_gets_a_graph_only_if_it_copies():
    def model(x, weight, flip):
        hidden = OPS.pair(x @ weight)[0]
        return OPS.pair((hidden.t() if flip else hidden).reshape(-1))[1]

    assert kinds(split(lambda x, w: model(x, w, False))[1]) == ["graph", "eager"]
    assert kinds(split(lambda x, w: model(x, w, True))[1]) == ["graph", "eager"] * 2


def test_it_serves_a_backend_of_an_engines_own():
    def model(x):
        with torch.autocast("cpu"):
            out = torch.empty_like(x)
            fill(out, (x @ x.T @ x).float())
            return (out @ x.T).reshape(x.shape[0], -1), pair(out)

    found = []

    def backend(graph, example_inputs):
        found.append(partition(graph, example_inputs, split_ops=[fill, OPS.pair.default]))
        return found[-1].module

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for x in (torch.randn(5, 3), torch.randn(9, 3)):
        torch.testing.assert_close(compiled(x), model(x))
    assert [kinds(parts) for parts in found] == [["graph", "eager", "graph", "eager"]]


@pytest.mark.parametrize("split_ops", [[print], OPS.fill, "attnreg_test::fill"])
def test_only_operators_can_be_split_at(split_ops):
    with pytest.raises(attnreg.ConfigError, match="split_ops must be a list of"):
        partition(fx.symbolic_trace(lambda x: x + 1), [torch.ones(1)], split_ops=split_ops)


def test_a_change_of_shape_in_place_is_refused():
    with pytest.raises(attnreg.CaptureError, match="unsqueeze_ changes a tensor's shape"):
        split(lambda x, weight: (x @ weight).unsqueeze_(0))
