import pytest
import torch
from typer.testing import CliRunner

from headwise import studies
from headwise.cli import app
from headwise.core.model import families
from headwise.core.passes import attention, forward
from tests import tiny, tiny_vision


def test_every_declared_family_has_a_tiny_model():
    assert set(families.FAMILIES) == set(tiny.FAMILIES)
    assert set(families.VISION_FAMILIES) == set(tiny_vision.FAMILIES)


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny_vision.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_family_conforms(family, dtype):
    if family in ("mixtral", "qwen3_moe") and dtype == torch.bfloat16:
        pytest.skip("rounding can route a token to another expert, in the stock model too")
    table = studies.check((tiny if family in tiny.FAMILIES else tiny_vision).lens(family, dtype))
    assert table["passed"].all(), table.to_string()


def failed(lens):
    table = studies.check(lens)
    return set(table["invariant"][~table["passed"]])


def test_the_checks_notice_planted_faults(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(forward.Pass, "mask", lambda *_, **__: None)  # no window, no padding
        assert {"logits equal the stock model's", "padded equals alone"} <= failed(
            tiny.lens("mistral")
        )
    with monkeypatch.context() as patch:
        patch.setattr(attention.torch, "sigmoid", torch.ones_like)  # only the shared keys count
        assert failed(tiny.lens()) == {"GCG scores the stock loss"}
    lens = tiny.lens()
    lens.cfg.blocks[1].out.weight.data.zero_()
    assert failed(lens) == {"an edit reaches the logits"}


def test_the_command_prints_the_table(model_folder):
    result = CliRunner().invoke(app, ["check", str(model_folder)])
    assert result.exit_code == 0
    assert result.output.count(" ok\n") == 19
