import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from headwise import probes
from tests import reference, tiny


def test_eta_beta_and_span_masses_follow_their_formulas(lens, prompt):
    found = probes.concentration(lens, prompt, heads=[(0, 1), (2, 2)])
    rows, t = reference.output_rows(prompt), prompt.spans["suffix"][-1]
    with torch.no_grad():
        stock = lens.model.double()(prompt.ids[None], output_attentions=True)
    weights = torch.cat(stock.attentions)[:, :, rows].numpy()
    log_eta = np.log((1 - weights[..., t]) / weights[..., t])
    logits, targets = stock.logits[0, rows], prompt.ids[prompt.spans["target"]]
    p, logit = (x[range(len(rows)), targets].numpy() for x in (logits.softmax(-1), logits))
    expected = {
        "head_log_eta": log_eta,
        "log_eta": log_eta[[0, 2], [1, 2]].mean(),
        "log_beta": np.log((1 - p) / p).mean(),
        "target_log_prob": np.log(p),
        "target_logit": logit,
        "beta_logit": (logits.sum(-1).numpy() - logit) / logit,
        "attention_on_t": weights[..., t].mean(-1),
        "attention_on_first": weights[..., 0].mean(-1),
        "attention_on_top": weights.max(-1).mean(-1),
    }
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=1e-3, atol=1e-5, err_msg=name)
    masses = found["attention_on_span"]
    assert_allclose(
        masses.sel(span="user"), weights[..., prompt.spans["user"]].sum(-1).mean(-1), 1e-4
    )
    assert_allclose(masses.drop_sel(span="subject").sum("span"), 1, rtol=1e-5)


def test_beta_stays_exact_when_the_target_is_certain(lens, prompt):
    before = probes.concentration(lens, prompt)["row_log_beta"]
    boost = 200 * torch.eye(384)[prompt.ids.roll(-1)]
    with lens.hooks([("hook_logits", lambda x, hook: x + boost)]):
        assert_allclose(probes.concentration(lens, prompt)["row_log_beta"], before - 200, rtol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_the_shared_term_sums_to_the_jacobian_of_z_in_q(family):
    lens = tiny.lens(family, torch.float64)
    prompt, (layer, head) = tiny.prompt(lens), (1, 2)
    term = probes.shared_term(lens, prompt, [(layer, head), (0, 0)]).sel(layer=layer, head=head)
    trace = reference.Trace(lens.model, prompt)
    q, z, row = trace.layers[layer]["q"], trace.layers[layer]["z"], trace.rows[1]
    jacobian = torch.stack([trace.grad(out, [q])[0][0, head, row] for out in z[0, head, row]])
    assert_allclose(term.sel(row=row).sum("key"), jacobian, atol=1e-6)
    norms = probes.shared_term(lens, prompt, norm=True).sel(layer=layer, head=head)
    assert_allclose(norms, np.linalg.norm(term, axis=(-2, -1)), atol=1e-9)
