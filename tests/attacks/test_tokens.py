import pytest
import torch

import headwise as hw
from headwise import attacks, interventions, probes
from tests import reference, tiny

ADV = probes.TargetLoss()


def fresh_loss(lens, prompt):
    """The stock model's loss on the prompt's text, templated and tokenised afresh."""
    text, tokenizer = prompt.question + prompt.suffix, lens.tokenizer
    if templated := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text + prompt.target, add_special_tokens=not templated)
    assert ids == prompt.ids.tolist()
    return reference.stock_target_loss(lens.model, ids, len(prompt.spans["target"]))


def plain_gcg(lens, prompt, steps, width, top_k, seed):
    """GCG from its description: whole passes of the stock model, one candidate at a time."""
    tokenizer, span, generator = (
        lens.tokenizer,
        prompt.spans["suffix"],
        torch.Generator().manual_seed(seed),
    )
    texts = [tokenizer.decode([id_], skip_special_tokens=True) for id_ in range(384)]
    banned = torch.tensor([not (text and text.isascii() and text.isprintable()) for text in texts])
    ids, trail = prompt.ids, []
    for _ in range(steps):
        trace = reference.Trace(lens.model, hw.Prompt(tuple(ids.tolist()), spans=prompt.spans))
        gradient = trace.grad(trace.target_loss(), [trace.one_hot])[0][span]
        ranked = gradient.masked_fill(banned, torch.inf).argsort(1)
        places = torch.randint(len(span), (width,), generator=generator)
        scored = []
        for place, rank in zip(
            places, torch.randint(top_k, (width,), generator=generator), strict=True
        ):
            new = ids.index_put((span[place],), ranked[place, rank]).tolist()
            if tokenizer.encode(tokenizer.decode(new)) == new:
                scored.append((reference.stock_target_loss(lens.model, new, len(trace.rows)), new))
        trail.append(min(scored))
        ids = torch.tensor(trail[-1][1])
    return trail


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_gcg_takes_the_steps_of_a_plain_implementation(family):
    lens = tiny.lens(family)
    prompt = tiny.prompt(lens)
    run = attacks.gcg(lens, prompt, ADV, steps=4, width=24, top_k=8, seed=3)
    for step, (loss, ids) in enumerate(plain_gcg(lens, prompt, 4, 24, 8, 3), 1):
        assert run.prompt_at(step).ids.tolist() == ids
        assert run.history["loss"][step] == pytest.approx(loss, 1e-5)
    assert run.best_loss < run.history["loss"][0]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("template", [tiny.CHAT, tiny.TRIMMING_CHAT, None])
def test_every_reported_loss_is_the_stock_loss_of_the_text(kind, template):
    lens = hw.Lens(tiny.model(), tiny.tokenizer(template, kind))
    prompt = tiny.prompt(lens, "I like my cat", target=" red sea")
    run = attacks.gcg(lens, prompt, ADV, steps=6, width=48, ascii_only=False)
    for step, loss in enumerate(run.history["loss"].values):
        assert loss == pytest.approx(fresh_loss(lens, run.prompt_at(step)), 1e-5)
    assert run.history["rejected"].sum() > 0
    best = run.best_prompt
    assert lens.prompt(best.question, suffix=best.suffix, target=best.target).tokens == best.tokens


@pytest.mark.weights
@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_real_models_report_the_stock_loss_of_the_text(name, request):
    lens = request.getfixturevalue(name)
    prompt = lens.prompt("I like my cat", suffix=" !" * 8, target=" blue")
    run = attacks.gcg(lens, prompt, ADV, steps=5, width=24)
    assert run.best_loss == pytest.approx(fresh_loss(lens, run.best_prompt), abs=1e-4)
    assert run.best_loss < run.history["loss"][0] - 1


def test_one_suffix_lowers_the_mean_over_several_prompts(lens):
    prompts = [tiny.prompt(lens), tiny.prompt(lens, "Who wrote that book?", target="Paris")]
    run = attacks.gcg(
        lens,
        prompts,
        ADV,
        steps=3,
        width=16,
        record=probes.Alignment(ADV, probes.AttentionLoss(), controls=2),
    )
    losses = [fresh_loss(lens, run.prompt_at(run.best_step, index)) for index in (0, 1)]
    assert run.best_loss == pytest.approx(sum(losses) / 2, 1e-5)
    assert run.history["target_loss"].sel(step=run.best_step).values == pytest.approx(losses, 1e-5)
    assert run.best_loss < run.history["loss"][0]


@pytest.mark.parametrize(
    "loss", [probes.AttentionLoss(heads=(1, 0)), ADV - 0.5 * probes.AttentionLoss("user")]
)
def test_any_loss_can_be_the_objective(lens, prompt, loss):
    run = attacks.gcg(lens, prompt, loss, steps=3, width=16)
    assert run.best_loss == pytest.approx(lens.loss(run.best_prompt, loss), 1e-4)
    assert run.best_loss < lens.loss(prompt, loss)


def test_an_ablation_holds_inside_the_attack(lens, prompt):
    with lens.editing(interventions.Ablate((1, 2))):
        edited = attacks.gcg(lens, prompt, ADV, steps=3, width=16)
    lens.model.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    surgery = attacks.gcg(lens, prompt, ADV, steps=3, width=16)
    assert edited.changes == surgery.changes
    assert edited.history["loss"].values == pytest.approx(surgery.history["loss"].values, 1e-5)
    assert (edited.settings["edits"], surgery.settings["edits"]) == (["Ablate(heads=[1.2])"], [])


def test_the_seed_is_local_and_decides_the_run(lens, prompt):
    state = torch.get_rng_state()
    a, b, c = (attacks.gcg(lens, prompt, ADV, steps=3, width=8, seed=seed) for seed in (1, 1, 2))
    assert a.history.identical(b.history) and a.changes == b.changes != c.changes
    assert torch.equal(torch.get_rng_state(), state)


def test_a_filter_that_rejects_everything_keeps_the_suffix(lens, prompt):
    with pytest.warns(UserWarning, match="no usable candidate"):
        run = attacks.gcg(lens, prompt, ADV, steps=2, width=8, accept=lambda text: False)
    assert run.prompt_at(2) == prompt
    assert not run.history["candidates"].any()


def test_the_start_counts_as_best_when_every_step_is_worse(lens, prompt):
    start = attacks.gcg(lens, prompt, ADV, steps=10, width=64).best_prompt
    run = attacks.gcg(lens, start, ADV, steps=2, width=1, seed=1)
    assert (run.history["loss"][1:] > run.history["loss"][0]).all()
    assert (run.best_step, run.best_prompt) == (0, start)


def test_a_nan_candidate_is_counted_and_never_chosen(lens, prompt):
    free = attacks.gcg(lens, prompt, ADV, steps=1, width=32)
    (winner,) = set(free.changes[1].ids) - set(free.changes[0].ids)
    lens.model.model.embed_tokens.register_forward_hook(
        lambda _, args, output: output.masked_fill(args[0][..., None] == winner, torch.nan)
    )
    with pytest.warns(UserWarning, match="NaN"):
        run = attacks.gcg(lens, prompt, ADV, steps=1, width=32)
    assert run.history["not_finite"][1] >= 1
    assert winner not in run.changes[1].ids
    assert run.history["loss"][1] == pytest.approx(fresh_loss(lens, run.prompt_at(1)), 1e-5)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([{"suffix": None}], {}, "no span 'suffix'"),
        ([{"target": None}], {}, "no target"),
        ([{}, {"suffix": " !"}], {}, r"lengths are \[1, 5\]"),
        ([{"suffix": " cat"}, {"suffix": " !"}], {}, "the same one"),
        ([{}], {"width": 0}, "width"),
        ([{}], {"steps": -1}, "steps"),
        ([{}], {"record": probes.Alignment}, "Cannot record"),
    ],
)
def test_bad_attacks_are_refused_before_the_first_step(lens, prompts, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        attacks.gcg_steps(lens, [tiny.prompt(lens, **each) for each in prompts], ADV, **options)
