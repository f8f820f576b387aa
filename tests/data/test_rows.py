"""The many ways of writing one conversation, and the fields that must not be dropped."""

import json

import pytest

import jaxint4 as j4

pytestmark = pytest.mark.filterwarnings("error")

TEMPLATE = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}{% for d in documents or [] %}D:{{ d.text }}|"
    "{% endfor %}{{ style }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "tide", "arguments": {"port": "Leith"}}
CALL_AS_TEXT = CALL | {"arguments": '{"port": "Leith"}'}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


Q, A, PAIR = said("user", "Q"), said("assistant", "A"), {"prompt": "Q", "completion": "A"}
ALIKE = {
    "s:S</s>u:Q</s>a:«A</s>»": [
        {"messages": [said("developer", "S"), Q, A]},
        {"System": "S", "conversations": sharegpt(("Human", "Q"), ("bot", "A"))},
        {"system_prompt": "S", "question": "Q", "response": "A", "id": "x1", "score": 0.5},
        {"system": "S", "messages": [said("system", "S"), Q], "answer": "A"},
        {"system": "S", "prompt": [Q], "completion": [A], "messages": None, "label": True},
        {"prompt": [said("system", [{"type": "text", "text": "S"}]), Q], "completion": A},
    ],
    "u:Q</s>a:«A</s>»": [
        {"messages": [said("system", None), Q | {"name": None}, A | {"tool_calls": []}]},
        {"messages": [Q, said("assistant", None, refusal="A")], "tools": [], "system": ""},
        PAIR | {"images": [], "history": [], "input": float("nan"), "weight": 1},
    ],
    "u:Q</s>a:«(R)A</s>»": [
        *({"messages": [Q, A | {name: "R"}]} for name in ("reasoning", "thinking")),
        {"messages": [Q, said("assistant", [{"type": "thinking", "thinking": "R"}, "A"])]},
        {"messages": [Q, said("assistant", "<think>\nR\n</think>\n\nA")]},
        PAIR | {"reasoning_content": "R"},
        PAIR | {"reasoning": "R", "completion": "R\n</think>A"},
    ],
    'u:Q</s>a:«(R)tide{"port": "Leith"}</s>»': [
        {"messages": [Q, said("function_call", f"<think>R</think>\n{json.dumps(CALL)}")]}
    ],
    f'T{json.dumps(TOOLS)}u:Q</s>a:«tide{{"port": "Leith"}}</s>»t:5</s>a:«A</s>»': [
        {
            "tools": TOOLS,
            "messages": [
                Q,
                said("assistant", None, tool_calls=[{"id": "1", "function": CALL_AS_TEXT}]),
                said("tool", [{"type": "text", "text": "5"}], tool_call_id="1"),
                A,
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [
                Q,
                said("assistant", "", function_call=CALL_AS_TEXT),
                said("function", 5),
                A,
            ],
        },
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": sharegpt(
                ("human", "Q"),
                ("function_call", json.dumps(CALL)),
                ("observation", "5"),
                ("gpt", "A"),
            ),
        },
    ],
    "u:1</s>a:2</s>u:Q</s>a:«A</s>»": [
        PAIR | {"history": [["1", "2"]]},
        PAIR | {"history": json.dumps([said("user", "1"), said("assistant", "2")])},
        *(
            {"messages": [said("user", "1"), said("assistant", "2", **mark), Q, A]}
            for mark in ({"weight": 0.0}, {"train": False}, {"masked": True}, {"label": False})
        ),
    ],
    "D:x|!u:Q\n\nC</s>a:«A</s>»": [
        PAIR
        | {"context": "C", "documents": [{"text": "x"}], "chat_template_kwargs": {"style": "!"}}
    ],
}


@pytest.fixture(scope="module")
def tokenizer(tokenizer_for):
    return tokenizer_for(TEMPLATE)


@pytest.mark.parametrize(("wanted", "row"), [(key, row) for key in ALIKE for row in ALIKE[key]])
def test_every_way_of_writing_a_row(shown, tokenizer, wanted, row):
    assert shown([row], tokenizer) == [wanted]


def test_named_columns_keep_the_rest_of_the_row(shown, tokenizer):
    row = {"system": "S", "prompt": "Q", "chosen": [Q, A], "rejected": "No"}
    with pytest.warns(UserWarning, match="'rejected' is not used: 1 of 1 rows"):
        assert shown([row], tokenizer, "prompt", "chosen") == ["s:S</s>u:Q</s>a:«A</s>»"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"label": False, "completion": "Go away"}, "labelled false: 1 of 2 rows.*row 2"),
        ({"text": "Go away", "label": False}, "labelled false"),
        (PAIR | {"answer": 42}, "'answer' is not used"),
        (PAIR | {"source": "Il fait beau"}, "'source' is not used"),
        (PAIR | {"reasoning": "off"}, "'reasoning' is not used"),
        ({"prompt": "Say: Q", "instruction": "Q", "output": "A"}, "'prompt' is not used"),
        (PAIR | {"hint": "Think of A"}, "'hint' is not used"),
        ({"messages": [Q, A, Q]}, "after the last answer are left out"),
        (PAIR | {"chat_template_kwargs": {"stile": "!"}}, "never reads 'stile'"),
    ],
)
def test_what_is_left_out_is_named(shown, tokenizer, row, message):
    with pytest.warns(UserWarning, match=message):
        assert set(shown([PAIR, row], tokenizer)) == {"u:Q</s>a:«A</s>»"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [Q, A, Q], "chosen": A, "rejected": A}, "'chosen' cannot be used"),
        ({"instruction": "Add", "question": "Q", "answer": "A"}, "'instruction' cannot be used"),
        (PAIR | {"thinking": "R", "completion": "<think>S</think>A"}, "two different"),
        (PAIR | {"label": 0}, "bad answer or be a category"),
        (PAIR | {"choices": ["A", "B"]}, "'choices' cannot be used"),
        (PAIR | {"weight": 0}, "'weight' cannot be used"),
        (PAIR | {"images": ["a.png"]}, "only text"),
        ({"text": "Q", "output": "A"}, "'output' cannot be used"),
        ({"instruction": "Q", "output": "", "text": "Q"}, "'output' is empty"),
        ({"system": "S", "messages": [said("system", "T"), Q, A]}, "differ"),
        ({"messages": [said("user", [{"type": "image_url", "image_url": "a"}]), A]}, "'image_url'"),
        ({"messages": [Q | {"images": ["a"]}, A]}, "only text"),
        ({"messages": [Q, said("assistant", None)]}, "message 2, the assistant's, is empty"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [Q, A | {"weight": 0}]}, "nothing to learn"),
        ({"messages": [Q, A | {"thinking": "R", "reasoning": "S"}]}, "two different"),
        ({"messages": [Q, A | {"tool_calls": [CALL | {"arguments": "{'a'"}]}]}, "not JSON"),
        (PAIR | {"tools": [{"description": "?"}]}, 'with a "name"'),
        (PAIR | {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_a_row_that_would_change_its_meaning_is_refused_by_number(tokenizer, row, message):
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        j4.read_examples([PAIR, row], tokenizer)
