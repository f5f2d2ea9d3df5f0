"""The measurements that bench.validate_gpu and `pytest --benchmark` share."""

import copy
import functools
import warnings

import torch
from torch.nn import functional as F

import thundernna_ext
from bench import checks, peers
from bench.records import has_fast_bfloat16, record_figures
from bench.timing import measure_kernel_seconds, time_call, time_interleaved
from bench.workloads import load_workload

STEP_EPS = 4 / 255
STEP_FORMATS = ["float32", "channels_last", "float16", "bfloat16", "float64"]


def run_main_job(device, sample_count):
    """Assert that one step fools ResNet-18, through the compiled kernel."""
    workload, eps = load_workload("resnet18", sample_count, device), 4 / 255
    images, labels = workload.images, workload.labels
    options = {"eps": eps, **workload.normalization}
    attack = functools.partial(thundernna_ext.attack, workload.model, images, labels, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adversarial, first_seconds = time_call(attack, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        thundernna_ext.attack(workload.model, images[:1], labels[:1], engine="eager", **options)
    operators = {event.name for event in profiler.events() if event.name.startswith("thundernna::")}
    result = thundernna_ext.Attack(workload.model, **options).run(images, labels)
    figures = {
        "first_seconds": first_seconds,
        "clean_accuracy": checks.measure_accuracy(workload.peer_model, images, labels),
        "accuracy": checks.measure_accuracy(workload.peer_model, adversarial, labels),
        "engine": result.engine,
        "precision": result.precision,
        "operators": sorted(operators),
        "warnings": [str(warning.message) for warning in caught],
    }
    record_figures("main_job", device, workload.case, {"ours": figures})
    assert operators, "the attack called no compiled operator"
    checks.assert_within_budget(adversarial, images, eps)
    assert figures["accuracy"] <= 0.1 * figures["clean_accuracy"], "the attack fooled under 90%"


def create_step_operands(batch_size, format_name, device):
    x = torch.rand(batch_size, 3, 224, 224, device=device)
    if format_name == "channels_last":
        x = x.to(memory_format=torch.channels_last)
    else:
        x = x.to(getattr(torch, format_name))
    return x, torch.randn_like(x) * 0.003


def time_kernels(functions, device, seconds):
    """As time_interleaved, with 20 launches between synchronizations on a GPU."""
    call_count = 20 if device == "cuda" else 1

    def launch(function):
        for _ in range(call_count - 1):
            function()
        return function()

    launches = {name: functools.partial(launch, function) for name, function in functions.items()}
    results, figures = time_interleaved(launches, device, seconds)
    for timing in figures.values():
        timing["seconds"] /= call_count
        timing["min_seconds"] /= call_count
    return results, figures


def compare_bandwidth(device, batch_size, format_name, seconds):
    """Time ops.step beside torch.add, which moves the same bytes, and assert its exact result."""
    x, grad = create_step_operands(batch_size, format_name, device)
    out = torch.empty_like(x)
    functions = {
        "ours": lambda: thundernna_ext.ops.step(x, grad, eps=STEP_EPS, out=out),
        "torch.add": lambda: torch.add(x, grad, out=out),
    }
    _, figures = time_kernels(functions, device, seconds)
    for timing in figures.values():
        timing["gigabytes_per_second"] = 3 * x.nbytes / timing["seconds"] / 1e9
    record_figures("bandwidth", device, {"format": format_name, "batch": batch_size}, figures)
    expected = thundernna_ext.reference.step(x[-2:].cpu(), grad[-2:].cpu(), eps=STEP_EPS)
    assert torch.equal(functions["ours"]()[-2:].cpu(), expected), "ops.step differs from reference"


def create_contenders(workload, steps, device, peer_names=("torchattacks",), full_precision=False):
    """Return name -> attack(images, labels): one step, or PGD with the same settings for all."""
    options = {"eps": workload.eps, **workload.normalization}
    if steps > 1:
        step_size = 2.5 * workload.eps / steps
        options |= {"method": "pgd", "steps": steps, "step_size": step_size, "random_start": True}
    contenders = {"ours": thundernna_ext.Attack(workload.model, **options)}
    if full_precision and has_fast_bfloat16(device):
        contenders["ours_full"] = thundernna_ext.Attack(workload.model, precision="full", **options)
    for name in filter(peers.is_installed, peer_names):
        contenders[name] = peers.PGD_PEERS[name](workload.peer_model, workload.eps, steps)
    if "torchattacks" in contenders and workload.images.dim() == 4:
        model = peers.ExpertModel(workload.peer_model)
        contenders["expert"] = peers.create_torchattacks(model, workload.eps, steps)
    return contenders


def compare_attacks(
    workload, steps, device, seconds, benchmark="attacks", min_round_count=1, **selection
):
    """Time whole attacks, warm, and assert that ours holds its budget and is as strong."""
    images, labels = workload.images, workload.labels
    contenders = create_contenders(workload, steps, device, **selection)
    functions = {
        name: functools.partial(attack, images, labels) for name, attack in contenders.items()
    }
    # A peer keeps no state, so one step warms it. Our warm-up also reports the engine.
    warmups = {
        name: functools.partial(attack, images, labels)
        for name, attack in create_contenders(workload, 1, device, **selection).items()
    }
    details = {}

    def warm_ours(name):
        run = functools.partial(contenders[name].run, images, labels)
        result, first_seconds = time_call(run, device)
        result = run() if device == "cuda" else result  # A recurring batch size is captured.
        details[name] = {"engine": result.engine, "precision": result.precision}
        details[name]["first_seconds"] = first_seconds

    warmups |= {name: functools.partial(warm_ours, name) for name in functions if "ours" in name}
    torch.manual_seed(0)
    results, figures = time_interleaved(functions, device, seconds, warmups, min_round_count)
    for name, adversarial in results.items():
        figures[name] |= checks.measure_strength(workload, adversarial) | details.get(name, {})
    clean = figures["clean"] = checks.measure_strength(workload, images)
    record_figures(benchmark, device, workload.case | {"steps": steps}, figures)
    for name in details:
        checks.assert_within_budget(results[name], images, workload.eps)
        assert figures[name]["loss"] > clean["loss"], f"{name} did not raise the loss"
        if "torchattacks" in figures:
            pair = (name, "torchattacks")
            strengths = (workload.measure_strength(contenders[n], results[n]) for n in pair)
            workload.assert_as_strong(*strengths)
    return figures


def compare_network(device, name, batch_sizes, steps, seconds):
    """Run compare_attacks at every batch size, also after a failed assertion."""
    workload, failures = load_workload(name, max(batch_sizes), device), []
    for batch_size in batch_sizes:
        try:
            compare_attacks(workload.take(batch_size), steps, device, seconds)
        except AssertionError as error:
            failures.append(f"batch {batch_size}: {error}")
    assert not failures, "; ".join(failures)


def run_evaluation(workload, eps, device, norm="linf", **options):
    """Time `evaluate`, confirm every success on the model itself, and return its figures."""
    images, labels, batches = workload.images, workload.labels, []
    options |= {"norm": norm, "progress": False, "on_batch": batches.append}
    evaluation, seconds = time_call(
        lambda: thundernna_ext.evaluate(
            workload.model, [(images, labels)], budgets=[eps], **workload.normalization, **options
        ),
        device,
    )
    order = torch.cat([batch.indices for batch in batches]).argsort()
    adversarial = torch.cat([batch.adversarial for batch in batches])[order].to(device)
    checks.assert_within_budget(adversarial, images, eps, norm)
    survivor_count = evaluation.robust[eps] + evaluation.masked[eps]
    figures = {
        "seconds": seconds,
        "accuracy": 100 * survivor_count / len(images),
        "confirmed_accuracy": checks.measure_accuracy(workload.peer_model, adversarial, labels),
        "gradients": evaluation.gradient_passes / len(images),
        "passes": (evaluation.forward_passes + evaluation.gradient_passes) / len(images),
    }
    is_survivor = torch.cat([batch.distance for batch in batches]).isinf()
    passes = torch.cat([batch.forward_passes + batch.gradient_passes for batch in batches])
    figures["passes_per_survivor"] = passes[is_survivor].sum().item() / max(survivor_count, 1)
    if not workload.is_randomized:
        # A candidate on the decision boundary can flip with the batch size's rounding.
        checks.assert_accuracy_at_most(
            figures["confirmed_accuracy"], figures["accuracy"], len(images)
        )
    return figures


def time_autoattack(workload, eps, norm, device):
    model, count = peers.PassCounter(workload.peer_model), len(workload.images)
    adversarial, seconds = time_call(
        lambda: peers.run_autoattack(model, workload.images, workload.labels, eps, norm), device
    )
    return {
        "seconds": seconds,
        "accuracy": checks.measure_accuracy(workload.peer_model, adversarial, workload.labels),
        "gradients": model.backward_count / count,
        "passes": (model.forward_count + model.backward_count) / count,
    }


def compare_evaluation(device, name, count):
    """Time a first and a warm `evaluate`, and then AutoAttack if it is installed."""
    workload = load_workload(name, count, device)
    evaluate = functools.partial(run_evaluation, workload, workload.eps, device)
    ours = evaluate()
    ours["warm_seconds"] = evaluate()["seconds"]
    if device == "cuda":
        ours["busy_percent"] = 100 * measure_kernel_seconds(evaluate) / ours["warm_seconds"]
    record_figures("evaluation", device, workload.case, {"ours": ours})  # The peer may time out.
    if peers.is_installed("pyautoattack"):
        peer = time_autoattack(workload, workload.eps, "linf", device)
        record_figures("evaluation", device, workload.case, {"ours": ours, "pyautoattack": peer})
        checks.assert_accuracy_at_most(ours["accuracy"], peer["accuracy"], count)


def compare_training(device, name, batch_size, steps, seconds):
    """Time a training step with PGD beside a hand-written one. Both run as an expert would."""
    workload = load_workload(name, batch_size, device)
    images = workload.images.contiguous(memory_format=torch.channels_last)
    labels, eps = workload.labels, workload.eps

    def compute_ours(model):
        options = {"eps": eps, "method": "pgd", "steps": steps}
        return thundernna_ext.adversarial_loss(model, images, labels, **options)

    def compute_handwritten(model):
        model.eval()
        adversarial = peers.run_handwritten_pgd(
            lambda x: F.cross_entropy(model(x), labels), images, eps, steps
        )
        return F.cross_entropy(model.train()(adversarial), labels)

    functions, losses = {}, {}
    for contender, compute_loss in ("ours", compute_ours), ("handwritten", compute_handwritten):
        model = copy.deepcopy(workload.model).to(memory_format=torch.channels_last)
        compute = functools.partial(peers.use_expert_precision(device)(compute_loss), model)
        functions[contender] = create_training_step(model, compute)
        torch.manual_seed(0)
        losses[contender] = functions[contender]()  # Later steps have other batch-norm statistics.
    _, figures = time_interleaved(functions, device, seconds)
    for contender, loss in losses.items():
        figures[contender]["loss"] = loss
    record_figures("pgd_training", device, workload.case | {"steps": steps}, figures)
    assert losses["ours"] >= 0.9 * losses["handwritten"], f"our loss is too low: {losses}"


def create_training_step(model, compute_loss):
    """The learning rate is 0, so that all contenders see the same weights and losses compare."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def run_step():
        model.train()
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step
