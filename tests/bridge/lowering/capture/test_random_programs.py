"""Random short programs of views, in-place writes, 0-d indices and `.data`, against eager torch over several calls."""

import random
import string

import pytest
import torch

from tandemrl import LoweringError, jit

# In a statement, $new is a new variable, and $u and $w are earlier ones. `a`, `b` and `pointer` live outside the
# function, `x` and `i` are its arguments, and `settings` is a dict that changes between calls.
VIEWS = [
    *("$u[i]", "$u[pointer]", "$u[..., i]", "$u[:, pointer]", "$u[pointer, i]", "$u[None, i, 1:]", "$u[i, [1, 0]]"),
    *("$u.narrow(-1, i, 2)", "$u.select(-1, pointer)", "$u[1:]", "$u[..., ::2]", "$u[0]", "$u.transpose(0, -1)"),
    *("$u.reshape(-1)", "$u.contiguous()", "$u.unsqueeze(1)", "$u.diagonal()", "$u.data", "$u.detach()"),
]
VALUES = ["$u.clone()", "$u.sin() + $w.mean()", "$u * settings['gain']", "$u.roll(0, 0)", "$u.flip(0)"]
WRITES = [
    *("$u.mul_(0.5)", "$u.add_($w.mean())", "$u.copy_($u.flip(-1))", "$u.clamp_(max=0.3)", "$u.data.sub_(1)"),
    *("$u[i] = $w.mean()", "$u[pointer] += settings['gain']", "$u[..., i] *= 2", "$u[0].zero_()"),
    *("$u[pointer].copy_($u[i] + 1)", "torch.neg($u, out=$u)", "pointer.add_(3).remainder_(4).sub_(2)"),
]
REBINDINGS = [
    "a.data = a.data * 0.5 + $u.detach().mean()",
    "a.data, b.data = b.data, a.data",
    "saved = a.data; a.data = b.data; $new = a * 2; a.add_(1); a.data = saved",
    "$u.data = $u.data + 1",
]
STATEMENTS = [*(f"$new = {value}" for value in VIEWS + VALUES), *WRITES, *WRITES, *REBINDINGS]
LENGTH = 10
CALLS = 5
MAY_BE_REFUSED = ("an assignment to Tensor.data", "its base needs gradients")


def source_of(lines, names, with_gradient):
    body = ["h = weight * x" if with_gradient else "h = x + 1", *lines]
    if with_gradient:
        body.append(f"(h.sin().sum() + {names[-1]}.sum()).backward()")
    body.append(f"return [value.detach().clone() for value in ({', '.join(names)})]")
    return "def program(x, i):\n" + "".join(f"    {line}\n" for line in body)


def outcome(source, wrap):
    """What each call returns, and all the state after it."""
    generator = torch.Generator().manual_seed(0)
    a, b, weight = (torch.randn(3, 4, 4, generator=generator) for _ in range(3))
    state = {"a": a, "b": b, "weight": weight.requires_grad_(), "pointer": torch.tensor(-1)}
    namespace = {"__name__": "program", "torch": torch, "settings": {"gain": 2.0}, **state}
    exec(source, namespace)
    program = wrap(namespace["program"])
    history = []
    for call in range(CALLS):
        x = torch.randn(3, 4, 4, generator=generator)
        results = program(x, torch.tensor(call % 2))
        gradient = None if weight.grad is None else weight.grad.clone()
        history.append([results, x, gradient, [tensor.detach().clone() for tensor in state.values()]])
        state["pointer"].fill_(call % 4 - 2)
        b.data.add_(0.25)
        if call == 2:
            namespace["settings"]["gain"] = -0.5
    return history


def write_program(seed):
    """Adds random statements one by one, and keeps those that eager torch can run."""
    chance = random.Random(seed)
    with_gradient = seed % 3 == 0
    lines, names = [], ["a", "b", "x", "h"]
    while len(lines) < LENGTH:
        template = chance.choice(STATEMENTS)
        u, w = chance.choices(names, weights=range(1, len(names) + 1), k=2)  # favours views of views
        line = string.Template(template).substitute(new=f"v{len(lines)}", u=u, w=w)
        defined = [*names, f"v{len(lines)}"] if "$new" in template else names
        try:
            outcome(source_of([*lines, line], defined, with_gradient), lambda function: function)
        except (IndexError, RuntimeError):
            continue
        lines.append(line)
        names = defined
    return source_of(lines, names, with_gradient)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 80), marks=pytest.mark.long)], ids=["few", "many"])
def test_a_random_program_agrees_with_eager_torch_or_is_refused(seeds):
    refused = 0
    for source in map(write_program, seeds):
        try:
            got = outcome(source, jit)
        except LoweringError as error:
            assert any(reason in str(error) for reason in MAY_BE_REFUSED), f"{error}\n{source}"
            refused += 1
            continue
        expected = outcome(source, lambda function: function)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, msg=lambda text, s=source: f"{text}\n{s}")
    assert refused <= len(seeds) / 4
