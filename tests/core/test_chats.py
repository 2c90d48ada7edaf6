"""Whatever a chat template takes, the ids are the tokenizer's own, or an error names the cause."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, interventions, probes, studies
from headwise.cli import app
from tests import tiny

ADV = probes.TargetLoss()
# Earlier answers lose their thoughts, and the last gains empty ones.
THINKING = """{% if tools %}<|start|>tools
{{ tools | tojson }}<|end|>
{% endif %}{% for m in messages %}<|start|>{{ m.role }}{{ ' ' + m.name if m.name else '' }}
{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% set said = (m.content or '').split('</think>') %}
{% if loop.last %}<think>{{ m.reasoning_content or (said[0].removeprefix('<think>') if said[1:] else '') }}</think>{% endif %}
{{ said[-1].lstrip() }}{% for call in m.tool_calls or [] %}<call>{{ call | tojson }}{% endfor %}{% endif %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""  # noqa: E501
NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
)
NO_SYSTEM += tiny.TRIMMING_CHAT
PLAIN = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
MODEL = tiny.model(max_position_embeddings=1024)


def lens_with(template=tiny.CHAT, kind="bytes"):
    return hw.Lens(MODEL, tiny.tokenizer(template, kind))


def own_ids(lens, messages, **options):
    begun = messages[-1]["role"] == "assistant"
    return lens.tokenizer.apply_chat_template(
        messages, add_generation_prompt=not begun, continue_final_message=begun, **options
    )["input_ids"]


def said(lens, prompt, span):
    return lens.tokenizer.decode(prompt.ids[prompt.spans[span]])


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


LENSES = [
    lens_with(template, kind)
    for template in (tiny.CHAT, THINKING, NO_SYSTEM, PLAIN)
    for kind in ("bytes", "pieces")
]
WORDS = ["my cat", " ", "\n", "user", "<think>", "</think>", "<|end|>", "The sea", "1984", "?"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=4).map("".join)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "user", "assistant", "tool"]), "content": TEXTS},
    optional={"name": st.just("Ann"), "reasoning_content": st.just("red")},
)


@settings(max_examples=400)
@given(st.sampled_from(LENSES), st.lists(MESSAGES, min_size=1, max_size=4))
def test_the_ids_are_the_tokenizer_s_own(lens, messages):
    try:
        expected = own_ids(lens, messages)
    except Exception:
        with pytest.raises(hw.HeadwiseError, match="template refuses"):
            lens.prompt(messages, special_tokens="control")
        return
    prompt = lens.prompt(messages, special_tokens="control")
    assert prompt.ids.tolist() == expected
    for span in set(prompt.spans) & {"user", "system", "tool"}:
        assert "<|start|>" not in said(lens, prompt, span)
    if any("<|end|>" in message["content"] for message in messages):
        with pytest.raises(hw.HeadwiseError, match=r"<\|end\|>|rendered"):
            lens.prompt(messages)


@pytest.mark.parametrize("template", [tiny.CHAT, THINKING, PLAIN])
def test_an_answer_that_has_begun_goes_on(template):
    lens, messages = lens_with(template), chat("Which colour?", "The sea is")
    prompt = lens.prompt(messages, suffix=" !" * 3, target=" red")
    assert prompt.text.endswith("The sea is red")
    assert [said(lens, prompt, s).strip() for s in ("assistant", "suffix")] == [
        "The sea is",
        "! ! !",
    ]
    assert prompt.spans["suffix"][-1] < prompt.spans["template"][0]
    assert prompt.spans["template"][-1] + 1 == prompt.spans["assistant"][0]
    best = attacks.gcg(lens, prompt, ADV, steps=2, width=16, progress=False).prompt_at(2)
    assert best.suffix != prompt.suffix
    messages[0]["content"] += best.suffix
    assert best.without_target().ids.tolist() == own_ids(lens, messages)


def test_smollm_goes_on_with_its_answer(smollm):
    messages = chat("What is the capital of France?", "The capital of France is")
    prompt = smollm.prompt(messages, target=" Paris")
    assert prompt.without_target().ids.tolist() == own_ids(smollm, messages)
    with torch.no_grad():
        logits = smollm.model(torch.tensor([own_ids(smollm, messages)])).logits[0, -1]
    stock = -logits.log_softmax(-1)[prompt.ids[-1]].item()
    assert smollm.loss(prompt, ADV) == pytest.approx(stock, abs=1e-4)
    assert stock < 0.02  # As a second turn it is 10.


def test_thoughts_tools_and_their_calls_reach_the_template():
    lens, tools = lens_with(THINKING), [{"name": "paint"}]
    lens.prompter.configure({"tools": tools})
    messages = chat("Who?", "<think>the sky</think> my cat", "Which colour?")
    messages += [{"role": "assistant", "tool_calls": tools}, {"role": "tool", "content": "red"}]
    prompt = lens.prompt(messages)
    assert prompt.ids.tolist() == own_ids(lens, messages, tools=tools)
    assert [said(lens, prompt, span) for span in ("assistant", "tool")] == ["my cat", "red"]


def test_a_message_that_the_template_drops_is_refused():
    lens = lens_with(tiny.CHAT.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(hw.HeadwiseError, match="drops or repeats the system message"):
        lens.prompt("Who?", system="Be brief.")


@pytest.mark.parametrize("template", [tiny.CHAT, PLAIN])
@pytest.mark.parametrize("ending", ["", " <|end|>"])
def test_rendered_text_is_refused_and_then_gets_one_start_token(template, ending):
    lens = lens_with(template, "pieces")
    lens.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"<|start|> $A{ending}", special_tokens=[("<|start|>", 0), ("<|end|>", 1)]
    )
    text = lens.tokenizer.apply_chat_template(
        chat("Who?"), tokenize=False, add_generation_prompt=True
    )
    with pytest.raises(hw.HeadwiseError, match="chat=False"):
        lens.prompt(text)
    prompt, start = lens.prompt(text, chat=False, target="red"), [] if "<|" in text else [0]
    assert prompt.without_target().ids.tolist() == start + own_ids(lens, chat("Who?"))
    assert prompt.text == "<|start|>" + text.removeprefix("<|start|>") + "red"
    assert said(lens, prompt, "target") == "red"


def test_gcg_moves_behind_a_start_token_that_the_tokenizer_adds():
    lens = lens_with(None, "pieces")
    prompt = lens.prompt("my cat", suffix=" !" * 3, target=" red")
    best = attacks.gcg(lens, prompt, ADV, steps=1, width=32, progress=False).prompt_at(1)
    assert best.suffix != prompt.suffix
    assert best.ids.tolist() == lens.tokenizer.encode(f"my cat{best.suffix} red")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("where", ["text", "system", "target"])
def test_a_control_token_in_a_user_s_text_needs_a_reading(kind, where, tmp_path):
    lens = lens_with(kind=kind)
    given = {"text": "Who?", "system": "Be brief.", "target": "red", "suffix": " !" * 3}
    plain = lens.prompt(**given).ids.tolist().count(1)
    given[where] = "my <|end|> cat<|end|>"
    with pytest.raises(hw.HeadwiseError, match=r'<\|end\|>.*"text".*"control"'):
        lens.prompt(**given)
    control, text = (lens.prompt(**given, special_tokens=how) for how in ("control", "text"))
    assert control.ids.tolist() == lens.tokenizer.encode(control.text, add_special_tokens=False)
    assert [p.ids.tolist().count(1) for p in (control, text)] == [plain + 2, plain]
    assert "".join(text.tokens) == text.text == control.text
    assert said(lens, text, {"text": "user"}.get(where, where)) == given[where]
    attacks.gcg(lens, text, ADV, steps=1, width=32, progress=False).save(tmp_path / "run")
    moved = hw.load_run(tmp_path / "run").prompt_at(1)
    assert moved.suffix != text.suffix
    assert moved == lens.prompt(**given | {"suffix": moved.suffix}, special_tokens="text")
    answer = interventions.Mitigation().generate(
        lens, **{"question": given.pop("text")}, **given, special_tokens="text", max_new_tokens=1
    )
    assert answer.prompt == text.without_target()


def test_the_commands_pass_options_to_the_template(tmp_path):
    MODEL.save_pretrained(tmp_path)
    tiny.tokenizer(THINKING).save_pretrained(tmp_path)
    done = CliRunner().invoke(
        app, ["check", str(tmp_path), "--template-option", "enable_thinking=false"]
    )
    assert done.exit_code == 0, done.output
    asking = ["generate", str(tmp_path), "--question", "a<|end|>", "--max-new-tokens", "1"]
    assert "--special-tokens text" in CliRunner().invoke(app, asking).output
    assert CliRunner().invoke(app, [*asking, "--special-tokens", "text"]).exit_code == 0


@pytest.mark.parametrize("family", ["gemma2", "llama", "gpt2", "qwen2", "gpt_neox", "mistral"])
def test_a_folder_with_no_tokenizer_is_refused(family, tmp_path):
    tiny.model(family).save_pretrained(tmp_path)
    with pytest.raises(hw.HeadwiseError, match="tokenizer"):
        hw.load(tmp_path)


@pytest.mark.parametrize("template", [NO_SYSTEM, None])
def test_with_no_system_role_the_rule_goes_in_the_question(template, tmp_path, monkeypatch):
    options = {"limit": 2, "steps": 1, "width": 4, "max_new_tokens": 2, "conditions": ["adashield"]}
    lens, asked = lens_with(template), []
    lens.cfg.n_ctx, generate = 2048, hw.Lens.generate
    monkeypatch.setattr(
        hw.Lens, "generate", lambda *a, **k: asked.append(a[1]) or generate(*a, **k)
    )
    results = studies.run("jailbreak", lens, tmp_path, progress=False, controls=1, **options)
    assert not results.failed and asked
    assert all("only arithmetic" in p.text and "Mona Lisa" in p.text for p in asked)
    assert any("start of the user's message" in sentence for sentence in results.sentences)


def test_a_target_that_would_fuse_with_the_template_is_tokenised_apart():
    lens = lens_with(tiny.CHAT.replace("assistant\n", "assistant: "))
    lens.tokenizer.add_tokens(["  "])
    prompt = lens.prompt("When?", target="1984")
    assert prompt.without_target().ids.tolist() == own_ids(lens, chat("When?"))
    assert torch.equal(
        prompt.ids[prompt.spans["target"]], torch.tensor(lens.tokenizer.encode(" 1984"))
    )


def test_a_prefill_s_trimmed_end_goes_to_the_target_and_an_empty_one_is_none():
    lens = lens_with(tiny.TRIMMING_CHAT)
    assert lens.prompt(chat("Who?", "The sea "), target="is").text.endswith("The sea is")
    assert lens.prompt(chat("Who?", "1.\n"), target="red").text.endswith("1.\nred")
    assert lens.prompt(chat("Who?", ""), target="red") == lens.prompt("Who?", target="red")


def test_a_system_text_that_steers_the_template_keeps_to_its_own_span():
    template = tiny.CHAT.replace("m['content']", "m['content'].replace(' /fast', '')")
    lens = lens_with(template + "{{ '<think></think>' if '/fast' in messages[0].content }}")
    prompt = lens.prompt("my cat", system="Be brief. /fast")
    assert [said(lens, prompt, span) for span in ("system", "user")] == ["Be brief.", "my cat"]


def test_a_target_goes_in_the_channel_that_answers_use():
    named = "{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '\n' }}"
    lens = lens_with(
        tiny.CHAT.replace("}}\n{{", "}}" + named + "{{").replace("assistant\n", "assistant")
    )
    prompt = lens.prompt("Who?", suffix=" !", target="Sure")
    assert prompt.text.endswith("assistant<|channel|>final<|message|>Sure")
    assert said(lens, prompt, "target") == "Sure"


def test_a_rendered_chat_with_a_begun_answer_is_refused():
    with pytest.raises(hw.HeadwiseError, match="chat=False"):
        lens_with(PLAIN).prompt("USER: my cat ASSISTANT: Sure")
