"""An edit or a hook reaches the calls that it was meant for, and no others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import headwise as hw
from headwise import attacks, interventions, probes
from headwise.interventions import Ablate, Scale
from tests import tiny

ADV = probes.TargetLoss()


def alone(lens, prompt, *edits):
    """The loss through a new Lens."""
    return hw.Lens(lens.model, lens.tokenizer).edited(*edits).loss(prompt, ADV)


def silence(head):
    def hook(z, hook):
        z[:, :, head[1]] = 0

    return [(f"blocks.{head[0]}.attn.hook_z", hook)]


BLOCKS = {
    "edit": lambda lens, head: lens.editing(Ablate(head)),
    "hook": lambda lens, head: lens.hooks(silence(head)),
}


def test_a_view_has_its_edits_and_leaves_the_lens_alone(lens, prompt):
    clean, first, second = lens.loss(prompt, ADV), Ablate((0, 1)), Scale((1, 2), 3)
    quiet = lens.edited(first)
    assert quiet.model is lens.model and (quiet.edits, lens.edits) == ((first,), ())
    torch.testing.assert_close(
        quiet(prompt), lens.run_with_hooks(prompt, fwd_hooks=silence((0, 1)))
    )
    with lens.editing(second):
        assert quiet.loss(prompt, ADV) == alone(lens, prompt, first)
        kept = lens.edited(first)
        lens(prompt)
    assert kept.loss(prompt, ADV) == alone(lens, prompt, second, first) != clean
    with quiet.editing(second):
        assert (quiet.loss(prompt, ADV), lens.loss(prompt, ADV)) == (kept.loss(prompt, ADV), clean)


def test_closing_a_view_closes_no_lens_above_it(lens, prompt):
    with lens.edited(Ablate((0, 1))) as quiet:
        pass
    other = lens.edited()
    assert other.loss(prompt, ADV) == lens.loss(prompt, ADV)
    lens.close()
    for closed in (quiet, other):
        with pytest.raises(hw.HeadwiseError, match="closed"):
            closed(prompt)


@pytest.mark.parametrize("kind", BLOCKS)
def test_zipped_generators_each_keep_their_own_block(lens, prompt, kind):
    def attack(head):
        with BLOCKS[kind](lens, head):
            yield from attacks.gcg_steps(lens, prompt, ADV, steps=2, width=4, progress=False)

    heads, clean = [(0, 1), (1, 2)], lens.loss(prompt, ADV)
    generators = list(map(attack, heads))
    for steps in zip(*generators, strict=False):
        for head, step in zip(heads, steps, strict=True):
            assert step.loss == pytest.approx(alone(lens, step.prompt, Ablate(head)), 1e-5)
        assert lens.loss(prompt, ADV) == clean
    assert lens.loss(prompt, ADV) == clean  # though the second is still paused in its block


def test_coroutines_each_keep_their_own_block(lens, prompt):
    async def loss(head):
        with lens.editing(Ablate(head)):
            await asyncio.sleep(0)
            return lens.loss(prompt, ADV)

    async def both():
        return await asyncio.gather(loss((0, 1)), loss((1, 2)))

    with ThreadPoolExecutor(1) as pool:  # a browser test may have left a loop in this thread
        found = pool.submit(asyncio.run, both()).result()
    assert found == [alone(lens, prompt, Ablate(head)) for head in [(0, 1), (1, 2)]]


def test_a_block_can_be_wrapped_in_a_context_manager(lens, prompt):
    @contextmanager
    def ablated():
        with lens.editing(Ablate((0, 1))):
            yield

    with ExitStack() as stack:
        stack.enter_context(ablated())
        assert lens.loss(prompt, ADV) == alone(lens, prompt, Ablate((0, 1)))


def test_a_block_that_seems_meant_for_other_work_is_refused(lens, prompt):
    def each_head():
        with lens.editing(Ablate((0, 1))):
            yield

    paused = each_head()
    next(paused)
    with pytest.raises(hw.HeadwiseError, match=r"each_head\(\) is paused.*lens.edited"):
        lens.loss(prompt, ADV)
    paused.close()
    with (
        pytest.raises(hw.HeadwiseError, match="thread began inside"),
        lens.editing(Ablate((0, 1))),
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(lens.loss, prompt, ADV).result()


@pytest.mark.parametrize("kind", BLOCKS)
def test_threads_give_the_results_of_one(lens, prompt, kind):
    heads, together = lens.cfg.heads(None), threading.Barrier(2, timeout=60)

    def losses(head):
        clean = lens.loss(prompt, ADV)
        with BLOCKS[kind](lens, head):
            together.wait()
            return clean, lens.loss(prompt, ADV)

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(losses, heads))
    expected = [(alone(lens, prompt), alone(lens, prompt, Ablate(head))) for head in heads]
    np.testing.assert_allclose(found, expected, 1e-5)


class Interleaved(RuleBasedStateMachine):
    heads = st.tuples(st.integers(0, 2), st.integers(0, 3))
    index = st.integers(0, 9)

    def __init__(self):
        super().__init__()
        self.lens, self.factor = tiny.lens(), torch.tensor(1.5)
        self.prompt, self.views = tiny.prompt(self.lens), [(self.lens, ())]
        self.attacks = []

    def require_true(self, loss, prompt, edits):
        assert loss == pytest.approx(alone(self.lens, prompt, *edits), 1e-5)

    @rule(at=index, head=heads, where=st.sampled_from([None, "user", "output"]))
    def view(self, at, head, where):
        (lens, edits), edit = (
            self.views[at % len(self.views)],
            Scale(head, self.factor, positions=where),
        )
        self.views.append((lens.edited(edit), (*edits, edit)))

    @rule(at=index, head=st.none() | heads, kind=st.sampled_from(["exact", "fast", "perturb"]))
    def begin_attack(self, at, head, kind):
        (lens, edits), own = self.views[at % len(self.views)], [Ablate(head)] if head else []
        start = (
            attacks.perturb_steps
            if kind == "perturb"
            else partial(attacks.gcg_steps, search=kind, width=4)
        )

        def steps():
            with lens.editing(own):
                yield from start(
                    lens,
                    self.prompt,
                    ADV,
                    record=lambda v, p: {"seen": v.loss(p, ADV)},
                    progress=False,
                )

        self.attacks.append((steps(), (*edits, *own)))
        self.step(-1)

    @precondition(lambda self: self.attacks)
    @rule(at=index)
    def step(self, at):
        steps, edits = self.attacks[at % len(self.attacks)]
        step = next(steps)
        self.require_true(step.loss, step.prompt, edits)
        self.require_true(float(step.record["seen"]), step.prompt, edits)

    @rule(layer=st.integers(0, 2), how=st.sampled_from(["data", "new", "hook", "factor"]))
    def change(self, layer, how):
        module = self.lens.model.model.layers[layer].self_attn.v_proj
        if how == "data":
            module.weight.data *= -0.9
        elif how == "new":
            module.weight = torch.nn.Parameter(module.weight.detach().roll(1, 0))
        elif how == "hook":
            module.register_forward_hook(lambda _, __, x: 0.8 * x)
        else:
            self.factor.data *= -1

    @rule(at=index, head=heads, error=st.sampled_from([ZeroDivisionError, KeyboardInterrupt]))
    def fail_inside_a_block(self, at, head, error):
        def fail(*_):
            raise error

        lens = self.views[at % len(self.views)][0]
        with pytest.raises(error), lens.editing(Ablate(head), interventions.Apply((2, 0), fail)):
            lens.loss(self.prompt, ADV)

    @precondition(lambda self: self.attacks)
    @rule(at=index)
    def fail_inside_an_attack(self, at):
        with pytest.raises(ZeroDivisionError):
            self.attacks.pop(at % len(self.attacks))[0].throw(ZeroDivisionError)

    @invariant()
    def every_view_is_true(self):
        for lens, edits in (self.views[0], self.views[-1]):
            self.require_true(lens.loss(self.prompt, ADV), self.prompt, edits)


TestInterleaved = Interleaved.TestCase
TestInterleaved.settings = settings(max_examples=20, stateful_step_count=16)
