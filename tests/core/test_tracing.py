"""In a process of their own, since importing nnsight patches torch for good."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import torch
from headwise import interventions
from tests import tiny

lens = tiny.lens()
prompt, before, model = tiny.prompt(lens), tiny.state(lens.model), lens.nnsight()
with lens.editing(interventions.Ablate("1.2")):
    expected, cache = lens.run_with_cache(prompt)
    answer = lens.generate(prompt, max_new_tokens=4)
with model.trace(prompt):
    model.blocks[1].attn.hook_z.output[:, :, 2] = 0
    pattern = model.blocks[2].attn.hook_pattern.output.save()
    logits = model.output.save()
torch.testing.assert_close((logits, pattern), (expected, cache["pattern", 2]))

lengths = []
with model.generate(prompt, max_new_tokens=4) as tracer:
    for _ in tracer.iter[:4]:
        z = model.blocks[1].attn.hook_z.output
        z[:, :, 2] = 0
        lengths.append(z.shape[1])
    traced = tracer.result.save()
assert lengths == [prompt.answer_start + step for step in range(4)], lengths
assert traced.ids.tolist() == answer.ids.tolist()
assert tiny.state(lens.model) == before and not lens.raw_hooks
"""


def test_a_trace_equals_an_edit_and_sees_whole_sequences(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r}){SCRIPT}"
    )
    subprocess.run([sys.executable, script], check=True)


@pytest.mark.weights
def test_the_example_gets_one_number_both_ways():
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/nnsight_ablation.py"], text=True
    )
    plain, edited, traced = (float(line.split()[-1]) for line in output.splitlines())
    assert edited == pytest.approx(traced, abs=2e-4)
    assert edited > plain + 0.05
