"""A linear model in a random stack of wrappers gets the exact answer, or a clear error."""

import functools
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.models.linear import EPS, count_exactly, create_linear_case
from thundernna_ext import evaluate


class Layer(nn.Module):
    """`function(inner, x, kwargs)`, with `inner` registered if it is a module."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x, **kwargs):
        return self.function(self.inner, x, kwargs)


def call_inner(inner, x, kwargs):
    return inner(x, **kwargs)


def convert_to_module(model):
    return model if isinstance(model, nn.Module) else Layer(model, call_inner)


def add_input_hook(model):
    model = convert_to_module(model)
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - 0.1) / 0.8)
    return model


def add_output_hook(model):
    model = convert_to_module(model)
    model.register_forward_hook(lambda _, __, logits: logits.roll(1, 1))
    return model


def hold_with_dropout(model, training=True):
    state = SimpleNamespace(layers={"dropout": nn.Dropout().train(training), "model": model})
    return lambda x, **kw: state.layers["model"](state.layers["dropout"](x), **kw)


WRAPPERS = {
    "input_hook": add_input_hook,
    "output_hook": add_output_hook,
    "compile": lambda model: torch.compile(model, backend="eager"),
    "parallel": lambda model: nn.DataParallel(convert_to_module(model)),
    "wraps": lambda m: functools.wraps(m, updated=())(lambda x, **kw: m(x.flip(3), **kw)),
    "partial": functools.partial,
    "method": lambda model: Layer(model, call_inner).forward,
    "in_place": lambda model: Layer(model, lambda inner, x, kw: inner(x.mul_(1.2), **kw)),
    "two_samples": lambda m: Layer(m, lambda inner, x, kw: inner(x, **kw).squeeze()[:, :]),
    "dropout": hold_with_dropout,
    "eval_dropout": lambda model: hold_with_dropout(model, False),
}
OUTPUTS = {
    "logits": lambda z: z,
    "probabilities": lambda z: z.softmax(1),
    "log_probabilities": lambda z: z.log_softmax(1),
    "mean_probabilities": lambda z: (z.softmax(1) + (9 * z).softmax(1)) / 2,
    "tuple": lambda z: (z.sum(), z, z.argmax(1)),
    "dict": lambda z: {"logits": z, "top": z.amax(1)},
    "object": lambda z: SimpleNamespace(logits=z[:, :, None]),
    "arrays": lambda z: [z.numpy(force=True)],
    "ambiguous": lambda z: {"first": z, "second": -z},
}
# Each has the function of the logits, and the argument for n samples and 10 classes.
ARGUMENTS = {
    "text": (lambda z, text: z @ text.T, lambda _: torch.eye(10).flip(0) + 0.1),
    "bias": (lambda z, bias: z + bias, lambda _: torch.linspace(-1, 1, 10)),
    "offsets": (lambda z, rows: z + rows, lambda n: torch.arange(10.0 * n).view(n, 10).sin()),
    "favorites": (
        lambda z, classes: z + torch.eye(10)[classes[: len(z)]],
        lambda n: [7 * index % 10 for index in range(n)],
    ),
}


def create_stack(linear, wrapper_names, output_name):
    def apply_arguments(inner, x, kwargs):
        logits = inner(x)
        for name, value in kwargs.items():
            logits = ARGUMENTS[name][0](logits, value)
        return logits

    model = Layer(linear, apply_arguments)
    for name in wrapper_names:
        model = WRAPPERS[name](model)
    return lambda x, **kwargs: OUTPUTS[output_name](model(x, **kwargs)), model


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=4),
    st.sampled_from(sorted(OUTPUTS)),
    st.sets(st.sampled_from(sorted(ARGUMENTS))),
    st.sampled_from([2, 10, 11]),
    st.sampled_from([1, 4, 16]),
)
def test_evaluation_is_exact_or_refused(
    wrapper_names, output_name, argument_names, count, batch_size
):
    kwargs = {name: ARGUMENTS[name][1](count) for name in sorted(argument_names)}
    linear, images, _ = create_linear_case(count)
    plain_names = ["eval_dropout" if name == "dropout" else name for name in wrapper_names]
    plain = create_stack(linear, plain_names, "logits")[1]
    with torch.compiler.set_stance("force_eager"):
        labels = plain(images.clone(), **kwargs).argmax(1)
        expected = count_exactly(lambda x: plain(x.clone(), **kwargs), images, labels)

    function, logit_model = create_stack(linear, wrapper_names, output_name)
    loader = DataLoader(TensorDataset(images, labels), batch_size)
    try:
        model = logit_model if output_name == "logits" else function
        evaluation = evaluate(model, loader, budgets=EPS, model_kwargs=kwargs)
    except TypeError as error:
        assert output_name == "ambiguous" and "output=" in str(error)
    else:
        assert output_name != "ambiguous"
        assert (evaluation.correct, evaluation.robust[EPS]) == expected
