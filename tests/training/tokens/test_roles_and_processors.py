"""Whose turns carry loss, and the chat template of a processor, of tool calls and of online DPO."""

import pytest

trl = pytest.importorskip("trl")

from pathlib import Path

import datasets
import lab
import transformers

import asrun
from asrun.probes.tokens.data_roles import DataRoles
from asrun.probes.tokens.roles import RoleFinder
from asrun.probes.tokens.templates import squeezed
from runs import errors, pairs, verdicts

OWN_TEMPLATE = lab.tiny.TEMPLATE.replace("<start> {{ m.role }}", "<start> {{ m.role }} :")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def with_a_tool(row):
    question, answer = row["messages"]
    called = [{"role": "assistant", "content": "so"}, {"role": "tool", "content": "one two three"}]
    return {"messages": [question, *called, answer, question, answer]}


@pytest.mark.parametrize(
    ("marked", "blamed"),
    [
        ("m.role == 'assistant'", None),
        ("m.role != 'user'", "tool result"),
        ("m.role == 'assistant' or (m.role == 'user' and not loop.first)", "user turn"),
    ],
    ids=["healthy", "tool results", "later questions"],
)
def test_only_the_assistant_carries_loss(bench, marked, blamed):
    def script():
        tok, rows = lab.tokenizer(), lab.tiny.chats(96)
        tok.chat_template = lab.tiny.TEMPLATE.replace("m.role == 'assistant'", marked)
        data = datasets.Dataset.from_list([*rows[:72], *map(with_a_tool, rows[72:])])
        options = {"assistant_only_loss": True, "max_steps": 3, "per_device_train_batch_size": 32}
        lab.finish(lab.sft(data=data, parts={"processing_class": tok}, **options))

    report = lab.record(script)
    found = verdicts(asrun.verify("out", all=True))

    assert errors(report) == ([("other_roles_masked", "assistant_only_loss")] if blamed else [])
    assert found["assistant_only_loss"] == ("contradicted" if blamed else "confirmed")
    assert found["loss_mask"] == ("unobserved" if blamed else "confirmed")
    assert all(blamed in each.message for each in report.findings if each.severity == "error")


def template_with(header, marked):
    """The user, the system and tools get one header, the assistant its own, and any other role this one."""
    return (
        "{% for m in messages %}<start> {{ 'user' if m.role in ['user', 'system', 'tool'] else 'assistant' "
        f"if m.role == 'assistant' else '{header}' }}}} {{% if {marked} %}}"
        "{% generation %}{{ m.content }} <end>{% endgeneration %}{% else %}{{ m.content }} <end>{% endif %} "
        "{% endfor %}{% if add_generation_prompt %}<start> assistant {% endif %}"
    )


@pytest.mark.parametrize(
    ("roles", "header", "marked", "verdict", "said"),
    [
        ("assistant observation", "Q", "m.role == 'assistant'", "confirmed", "16 user turns"),
        ("assistant observation", "Q", "m.role != 'user'", "contradicted", "4 of 4 `observation` turns"),
        ("assistant ipython", "assistant", "m.role != 'user'", "unobserved", "`ipython` cannot be told"),
        ("function_call tool", "Q", "m.role not in ['user', 'tool']", "unobserved", "thought or call"),
    ],
    ids=["healthy", "results carry loss", "set off like the assistant", "the assistant's own call"],
)
def test_roles_that_only_the_data_names(bench, roles, header, marked, verdict, said):
    def script():
        tok, rows = lab.tokenizer(), lab.tiny.chats(16)
        tok.chat_template = template_with(header, marked)
        for row in rows[3::4]:
            row["messages"][1:1] = [{"role": role, "content": "one two three"} for role in roles.split()]
        options = {"assistant_only_loss": True, "max_steps": 2, "per_device_train_batch_size": 8}
        lab.finish(lab.sft(data=datasets.Dataset.from_list(rows), parts={"processing_class": tok}, **options))

    (field,) = (each for each in lab.record(script).fields if each.name == "assistant_only_loss")

    assert field.verdict == verdict
    assert said in next(pair.observed for pair in field.pairs if pair.check == "other_roles_masked")


def test_the_roles_of_a_dataset_are_read_without_rendering_it():
    talks = [["human", "gpt"], ["system", "human", "function_call", "observation", "gpt"]]
    rows = [{"id": [1], "talk": [{"from": role, "value": "so"} for role in talk]} for talk in talks]
    data = DataRoles()

    data.note_dataset(datasets.Dataset.from_list(rows))

    others, assistants, unsure = data.speakers()
    assert set(others) == {"system", "human", "function_call", "observation"}
    assert (assistants, unsure) == ({"assistant", "gpt"}, {"function_call"})


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "gptoss"])
def test_the_turns_of_real_templates_are_found(family):
    path = Path(trl.__file__).parent / "chat_templates" / f"{family}.jinja"
    if not path.exists():
        pytest.skip("this TRL does not have the template")

    def render(messages):
        try:
            rendered = transformers.utils.chat_template_utils.render_jinja_template(
                [messages], chat_template=path.read_text(), bos_token="<s>"
            )
        except Exception:
            return None
        return rendered[0][0]

    said = [
        ("user", "Sum?"),
        ("assistant", ""),
        ("tool", "RESULT"),
        ("assistant", "Three."),
        ("user", "More?"),
    ]
    messages = [
        {"role": role, "content": text} | ({} if text else {"tool_calls": [CALL]}) for role, text in said
    ]
    text = squeezed(render(messages))

    data = DataRoles()
    data.note_conversations([messages])
    finder = RoleFinder([render], squeezed, data.speakers())

    found = [(role, text[start:end]) for role, start, end in finder.turns(text)]

    assert not finder.untold
    assert [each for each in found if each[0] != "system"] == [
        (role, squeezed(words)) for role, words in said if role != "assistant"
    ]


class Processor(transformers.ProcessorMixin):
    """Like a vision-language model's, it renders with a template of its own."""

    attributes = ("tokenizer",)
    tokenizer_class = "AutoTokenizer"

    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)


@pytest.mark.parametrize(
    ("built_with", "changed", "blamed"),
    [
        (OWN_TEMPLATE, None, False),
        (lab.tiny.TEMPLATE, "processor", False),
        (lab.tiny.TEMPLATE, "tokenizer", True),
    ],
    ids=["its own", "set on the processor", "set on its tokenizer, which renders nothing"],
)
def test_a_processors_template(bench, built_with, changed, blamed):
    def script():
        tok = lab.tokenizer()
        processor = Processor(tok, built_with)
        if changed:
            (processor if changed == "processor" else tok).chat_template = OWN_TEMPLATE

        def collate(rows):
            texts = processor.apply_chat_template([row["messages"] for row in rows], tokenize=False)
            batch = tok(texts, padding=True, return_tensors="pt")
            return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

        parts = {"processing_class": processor, "data_collator": collate}
        lab.finish(lab.trainer(data=lab.chats(), parts=parts, remove_unused_columns=False, max_steps=3))

    report = lab.record(script)

    assert {name for _, name in errors(report)} == ({"chat_template"} if blamed else set())
    assert pairs(report, "chat_template")["template_rendered"] == ("contradicted" if blamed else "confirmed")


@pytest.mark.parametrize("ships", [True, False])
def test_a_template_that_is_named_for_tool_calls(bench, ships):
    def script():
        tok, tools = lab.tokenizer(), [{"type": "function", "function": {"name": "add"}}]
        tok.chat_template = {"default": lab.tiny.TEMPLATE, "tool_use": OWN_TEMPLATE}
        encoded = (
            tok.apply_chat_template(row["messages"], tools, return_dict=True) for row in lab.tiny.chats(16)
        )
        data = datasets.Dataset.from_list([{**row, "labels": row["input_ids"]} for row in encoded])
        run = lab.trainer(data=data, tok=tok, max_steps=2)
        run.train()
        tok.chat_template = tok.chat_template if ships else lab.tiny.TEMPLATE
        run.save_model()

    assert verdicts(lab.record(script))["chat_template"] == ("confirmed" if ships else "contradicted")


@lab.needs_trl_1
@pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])
def test_online_dpo_renders_inside_its_steps(bench, broken):
    def script():
        from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

        tok, judge = lab.tokenizer(), lab.tokenizer()
        tok.chat_template = OWN_TEMPLATE

        def reward(prompts, completions, **_):
            chats = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
            return [float(len(text) % 7) for text in judge.apply_chat_template(chats, tokenize=False)]

        options = {"max_steps": 2, "max_new_tokens": 4, "gradient_checkpointing": False}
        data = datasets.Dataset.from_list([{"prompt": row["messages"][:1]} for row in lab.tiny.chats(16)])
        config = OnlineDPOConfig(**lab.QUICK | options)
        run = OnlineDPOTrainer(
            lab.model(), lab.model(), reward, config, train_dataset=data, processing_class=tok
        )
        lab.finish(run)

    Path("chat.jinja").write_text(lab.tiny.TEMPLATE if broken else OWN_TEMPLATE)
    report = lab.record(script, {"chat_template_path": "chat.jinja"})

    assert pairs(report, "chat_template_path")["template_rendered"] == (
        "contradicted" if broken else "confirmed"
    )
    assert {name for _, name in errors(report)} == ({"chat_template_path"} if broken else set())
