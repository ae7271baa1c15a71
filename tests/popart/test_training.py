"""Gradients, anchors, accumulation and replicas, against values worked out by hand or by PyTorch."""

import numpy as np
import pytest
import torch

import ipu_dynamo
import popart
from examples import popart_digits
from tests.popart.driver import GRADIENT, assert_close, captured_ops, floats, linear_model, make, read, ready, run

MEAN = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
RUNNING = {"meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy.Running}
RATE, DECAY = "scaledLearningRate0___default___FLOAT", "weightDecayScaleFactor0___default___FLOAT"


def gemm_model(reduction):
    builder = popart.Builder()
    a = builder.addInputTensor("FLOAT", [2, 4], "a")
    b = builder.addInitializedInputTensor(np.ones((4, 6), np.float32), "b")
    c = builder.addInitializedInputTensor(np.zeros((2, 6), np.float32), "c")
    out = builder.aiOnnx.gemm([a, b, c], 1.0, 1.0, False, False)
    return builder, out, builder.aiGraphcore.identityloss([out], reduction)


def test_a_mean_loss_divides_by_the_elements_of_one_micro_batch():
    builder, out, loss = gemm_model(popart.ReductionType.Mean)
    optimizer = popart.SGD({"defaultLearningRate": (0.01, False)})
    session = ready(builder, [GRADIENT + out, GRADIENT + "b", RATE, DECAY], loss, optimizer)
    anchors = run(session, {"a": np.ones((2, 4), np.float32)})
    assert_close(anchors[GRADIENT + out], np.full((2, 6), 1 / 12))
    assert_close(anchors[GRADIENT + "b"], np.full((4, 6), 1 / 6))
    assert (anchors[RATE], anchors[DECAY]) == (np.float32(0.01), 1)
    assert_close(read(session, "b"), np.full((4, 6), 1 - 0.01 / 6), 1e-7)
    assert_close(read(session, "c"), np.full((2, 6), -0.01 / 12), 1e-7)


def test_gradient_anchors_stay_per_replica_and_the_update_sums_them():
    builder, _, loss = gemm_model(popart.ReductionType.Sum)
    session = ready(builder, [GRADIENT + "b", "FinalReducedGradient___b"], loss, replicas=4)
    a = floats(4, 2, 4)
    anchors = run(session, {"a": a})
    per_replica = np.repeat(a.sum(1)[..., None], 6, -1)
    assert_close(anchors[GRADIENT + "b"], per_replica)
    assert_close(anchors["FinalReducedGradient___b"], np.stack([per_replica.sum(0)] * 4))
    assert_close(read(session, "b"), 1 - 0.1 * per_replica.sum(0))


def test_the_gradient_of_an_input_needs_no_weights():
    builder = popart.Builder()
    left, right = builder.addInputTensor("FLOAT", [1, 4]), builder.addInputTensor("FLOAT", [4, 1])
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.matmul([left, right])])
    session = make(builder, [GRADIENT + left], loss, replicas=2)
    session.prepareDevice()
    data = floats(8)
    assert_close(run(session, {left: data, right: data})[GRADIENT + left], data.reshape(2, 1, 4))


@pytest.mark.parametrize(("flag", "expected"), [(False, [0, 0]), (True, [np.inf, 0.25])])
def test_a_branch_that_is_not_taken_sends_no_nan(flag, expected):
    builder = popart.Builder()
    choice, x = builder.addInputTensor("BOOL", []), builder.addInputTensor("FLOAT", [2])
    steep = builder.aiOnnx.sqrt([builder.addInitializedInputTensor(np.float32([0, 4]), "w")])
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    for branch, source in [(then, steep), (otherwise, x)]:
        branch.addInputTensorFromParentGraph(source)
        branch.addOutputTensor(branch.aiOnnx.identity([source]))
    chosen = builder.aiOnnx.logical_if([choice], 1, otherwise, then)
    session = ready(builder, [GRADIENT + "w"], builder.aiGraphcore.identityloss(chosen, popart.ReductionType.Sum))
    assert_close(run(session, {choice: np.array(flag), x: floats(2)})[GRADIENT + "w"], expected)


def test_an_alias_has_its_own_gradient():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3])
    alias = builder.aiOnnx.identity([x])
    loss = builder.aiOnnx.reducesum([builder.aiOnnx.add([builder.aiGraphcore.scale([alias], 2), x])])
    anchors = run(ready(builder, [GRADIENT + x, GRADIENT + alias], loss), {x: floats(3)})
    assert (anchors[GRADIENT + x].tolist(), anchors[GRADIENT + alias].tolist()) == ([3] * 3, [2] * 3)


@pytest.mark.parametrize(("settings", "divisor"), [({}, 1), (MEAN, 6), (MEAN | RUNNING, 6)])
def test_batches_accumulation_and_replicas(settings, divisor):
    w = floats(5)
    builder, loss = linear_model(w=w)
    optimizer = popart.SGD({"defaultLearningRate": (0.1, False), "lossScaling": (8.0, True)})
    wanted = ["w", "UpdatedVar___w", "Accum___w", GRADIENT + "w", loss, RATE]
    session = ready(builder, wanted, loss, optimizer, batches=4, accumulations=3, replicas=2, **settings)
    x = floats(4, 3, 2, 5)
    anchors = run(session, {"x": x})

    after = w - 0.1 * x.sum((1, 2)).cumsum(0) / divisor
    before = np.broadcast_to(np.stack([w, *after[:-1]])[:, None, None], x.shape)
    running = RUNNING.items() <= settings.items()
    assert_close(anchors["w"], before)
    assert_close(anchors["UpdatedVar___w"], np.broadcast_to(after[:, None, None], x.shape))
    assert_close(anchors[GRADIENT + "w"], 8 * x)
    assert_close(anchors["Accum___w"], 8 * x.cumsum(1) / (np.arange(1, 4)[:, None, None] if running else 1))
    assert_close(anchors[loss], (before * x).sum(-1))
    assert_close(anchors[RATE], np.full((4, 3, 2), 0.1 / 8 / (1 if running else divisor)), 1e-7)
    assert_close(read(session, "w"), after[-1])


@pytest.mark.parametrize("accumulations", [1, 2])
def test_anchor_return_types(accumulations):
    builder, loss = linear_model(w=np.zeros(3, np.float32), v=np.zeros(3, np.float32))
    kinds = {"x": ("EveryN", 2), GRADIENT + "w": ("Sum",), GRADIENT + "v": ("final",), "w": ("Final",)}
    flow = {name: popart.AnchorReturnType(*kind) for name, kind in kinds.items()}
    session = ready(builder, flow, loss, batches=4, accumulations=accumulations, replicas=2)
    x = floats(4 * accumulations, 2, 3)
    for runs in (1, 2):
        anchors = run(session, {"x": x})
        assert_close(anchors["x"].reshape(-1, 2, 3), x[1::2])
        assert_close(anchors[GRADIENT + "w"], x.sum(0))
        assert_close(anchors[GRADIENT + "v"], x[-1])
        assert_close(anchors["w"], np.stack([-0.1 * runs * x.sum((0, 1))] * 2))


def test_a_broadcast_input_has_no_replica_dimension():
    builder = popart.Builder()
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    shared, own = builder.addInputTensor("FLOAT", [2], settings, "shared"), builder.addInputTensor("FLOAT", [2])
    total = builder.aiOnnx.add([shared, own])
    pairs = popart.CommGroup(popart.CommGroupType.Orthogonal, 2)
    reduced = builder.aiGraphcore.replicatedallreduce([own], commGroup=pairs)
    share = builder.aiGraphcore.replicatedreducescatter([own], commGroup=pairs)
    a, b = floats(3, 2), floats(3, 4, 2)
    anchors = run(ready(builder, [total, reduced, share], batches=3, replicas=4), {shared: a, own: b})
    sums = b + np.roll(b, 2, 1)
    assert_close(anchors[total], a[:, None] + b)
    assert_close(anchors[reduced], sums)
    assert_close(anchors[share], sums[:, range(4), [0, 0, 1, 1], None])


def test_batch_norm_keeps_biased_running_statistics_and_does_not_train_them():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 2, 3])
    names = [builder.addInitializedInputTensor(np.ones(2, np.float32), name) for name in ("s", "b", "mean", "variance")]
    y, *_ = builder.aiOnnx.batchnormalization([x, *names], 5, momentum=0.75)
    session = ready(builder, [y], builder.aiGraphcore.l1loss([y], 1.0), popart.ConstSGD(0.1, weight_decay=0.5))
    data = floats(4, 2, 3)
    normal = torch.nn.functional.batch_norm(torch.tensor(data), None, None, training=True)
    assert_close(run(session, {x: data})[y], normal + 1)
    assert_close(read(session, "mean"), 0.75 + 0.25 * data.mean((0, 2)))
    assert_close(read(session, "variance"), 0.75 + 0.25 * data.var((0, 2)))


def test_nll_skips_ignored_labels_and_survives_a_saturated_softmax():
    builder = popart.Builder()
    logits, labels = builder.addInputTensor("FLOAT", [3, 4]), builder.addInputTensor("INT32", [3])
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels], ignoreIndex=-1)
    scores, classes = torch.randn(3, 4).mul(200).requires_grad_(), torch.tensor([0, -1, 2])
    anchors = run(ready(builder, [loss, GRADIENT + logits], loss), {logits: scores.detach(), labels: classes})
    losses = torch.nn.functional.cross_entropy(scores, classes, ignore_index=-1, reduction="none")
    assert_close(anchors[loss], losses.clamp(max=-np.log(1e-7)).sum() / 2)
    assert_close(anchors[GRADIENT + logits], torch.autograd.grad(losses.sum() / 2, scores)[0])


@pytest.mark.parametrize(("dtype", "floor"), [(np.float32, 1e-7), (np.float16, 6.104e-5)])
def test_nll_has_a_floor_that_the_gradient_passes(dtype, floor):
    builder = popart.Builder()
    p, labels = builder.addInputTensor(dtype, [2, 2]), builder.addInputTensor("INT32", [2])
    loss = builder.aiGraphcore.nllloss([p, labels], popart.ReductionType.Sum)
    anchors = run(
        ready(builder, [loss, GRADIENT + p], loss), {p: dtype([[0, 1], [0.5, 0.5]]), labels: np.int32([0, 1])}
    )
    assert_close(anchors[loss], -np.log(floor * 0.5), 1e-3)
    assert_close(anchors[GRADIENT + p], [[-1 / floor, 0], [0, -2]], 1e-3)


@pytest.mark.parametrize(("blank", "reduction", "zero_infinity"), [(0, "Mean", True), (2, "NoReduction", False)])
def test_ctc_loss_matches_pytorch(blank, reduction, zero_infinity):
    """The samples have repeated labels, an empty target, a short input, and a target that cannot be spelt in time."""
    logits, targets = (
        torch.randn(7, 4, 4, requires_grad=True),
        torch.tensor([[1, 1, 3], [9, 9, 9], [3, 1, 9], [1, 1, 1]]),
    )
    lengths = torch.tensor([7, 5, 2, 4]), torch.tensor([3, 0, 2, 3])
    builder = popart.Builder(opsets={"ai.onnx": 13})
    arrays = [logits.detach().numpy(), *(each.numpy().astype(np.uint32) for each in (targets, *lengths))]
    x, *others = inputs = [builder.addInputTensor(popart.TensorInfo(array)) for array in arrays]
    operands = [builder.aiOnnx.logsoftmax([x]), *others]
    loss = builder.aiGraphcore.ctcloss(operands, popart.ReductionType[reduction], blank, zeroInfinity=zero_infinity)
    session = ready(builder, [loss, GRADIENT + x], loss) if zero_infinity else ready(builder, [loss])
    anchors, kind = run(session, dict(zip(inputs, arrays))), "mean" if zero_infinity else "none"
    expected = torch.nn.functional.ctc_loss(logits.log_softmax(-1), targets, *lengths, blank, kind, zero_infinity)
    assert_close(anchors[loss], expected)
    if zero_infinity:
        assert_close(anchors[GRADIENT + x], torch.autograd.grad(expected, logits)[0])


def test_dropout_is_fresh_repeatable_and_shared_with_its_gradient():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2000])
    (y,) = builder.aiOnnx.dropout([x], 1, 0.25)
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    recompute = popart.RecomputationType.RecomputeAll
    session = ready(builder, [y, GRADIENT + x], loss, batches=2, replicas=2, autoRecomputation=recompute)
    ones = {x: np.ones(8000, np.float32)}
    session.setRandomSeed(3)
    first = run(session, ones)
    assert len({mask.tobytes() for mask in first[y].reshape(4, -1)}) == 4
    assert (first[y] == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert first[y].max() == pytest.approx(4 / 3)
    assert_close(first[GRADIENT + x], first[y])
    state = session.getRNGState()
    second = run(session, ones)[y]
    assert not np.array_equal(second, first[y])
    session.setRNGState(state)
    assert np.array_equal(run(session, ones)[y], second)


def test_stochastic_rounding_keeps_small_updates_and_equal_replicas():
    builder, loss = linear_model(w=np.ones(4096, np.float16))
    session = ready(builder, ["w"], loss, popart.ConstSGD(5e-5), replicas=2, enableStochasticRounding=True)
    session.setRandomSeed(0)
    weights = run(session, {"x": np.ones((2, 4096), np.float16)})["w"]
    assert weights.dtype == np.float16 and np.array_equal(weights[0], weights[1])
    assert 1 - weights.mean(dtype=np.float64) == pytest.approx(1e-4, rel=0.15)


def deep_model():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [512, 16], "x")
    for layer in range(16):
        with builder.virtualGraph(layer // 8), builder.pipelineStage(layer // 8):
            w = builder.addInitializedInputTensor(floats(16, 16) / 4, f"w{layer}")
            x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, w])])
    with builder.virtualGraph(1), builder.pipelineStage(1):
        return builder, builder.aiGraphcore.l1loss([x], 1.0)


def test_recomputation_saves_memory_and_changes_no_result():
    builder, loss = deep_model()
    modes = (popart.RecomputationType.NoRecompute, popart.RecomputationType.Standard)
    plain, thrifty = (ready(builder, [GRADIENT + "w0"], loss, autoRecomputation=mode) for mode in modes)
    inputs = {"x": floats(512, 16)}
    assert_close(run(thrifty, inputs)[GRADIENT + "w0"], run(plain, inputs)[GRADIENT + "w0"], 1e-6)
    assert captured_ops(thrifty).count("aten.tanh.default") > captured_ops(plain).count("aten.tanh.default")
    assert thrifty._first.executable.program.arena_bytes < 0.8 * plain._first.executable.program.arena_bytes


def test_placement_reaches_the_estimate():
    builder, loss = deep_model()
    placed = {"ipus": 2, "accumulations": 8, "virtualGraphMode": popart.VirtualGraphMode.Manual}
    sharded, pipelined = (make(builder, [loss], loss, enablePipelining=on, **placed) for on in (False, True))
    assert 0 < pipelined.getCycleCount() < sharded.getCycleCount() == sharded.estimate().cycles
    with pytest.raises(popart.popart_exception, match="virtual graph 1"):
        make(builder, [loss], loss, **placed | {"ipus": 1}).prepareDevice()


def test_a_model_that_would_not_fit_warns_or_raises():
    builder = popart.Builder()
    y = builder.aiOnnx.softmax([builder.addInputTensor("FLOAT", [1024, 1024])])
    tiny = popart.DeviceManager().createIpuModelDevice({"tilesPerIPU": 4})
    arguments = (builder.getModelProto(), popart.DataFlow(1, [y]), tiny)
    with pytest.warns(ipu_dynamo.DoesNotFitWarning):
        popart.InferenceSession(*arguments).prepareDevice()
    with pytest.raises(popart.OutOfMemoryException):
        popart.InferenceSession(*arguments, userOptions=popart.SessionOptions(strictMemory=True)).prepareDevice()


def test_the_example_learns_the_digits_without_the_host():
    with ipu_dynamo.profile() as profile:
        assert popart_digits.main(epochs=5) > 0.95
    assert not profile.host_ops


def test_recomputation_changes_no_dropout_mask():
    builder = popart.Builder()
    hidden = builder.addInputTensor("FLOAT", [8, 6], "x")
    for layer in range(4):
        product = builder.aiOnnx.matmul([hidden, builder.addInitializedInputTensor(floats(6, 6), f"w{layer}")])
        (hidden,) = builder.aiOnnx.dropout([builder.aiOnnx.tanh([product])], 1, 0.2)
        hidden = builder.aiOnnx.concat(builder.aiOnnx.split([hidden], 2, 1, [1, 5])[::-1], 1)
    loss, inputs = builder.aiGraphcore.l1loss([hidden], 1.0), {"x": floats(8, 6)}

    def gradient(mode):
        session = ready(builder, [GRADIENT + "w0"], loss, autoRecomputation=mode)
        session.setRandomSeed(1)
        return run(session, inputs)[GRADIENT + "w0"]

    assert_close(gradient(popart.RecomputationType.RecomputeAll), gradient(popart.RecomputationType.NoRecompute))
