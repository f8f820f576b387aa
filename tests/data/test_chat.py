"""What a chat template did is checked, and repaired where it can be."""

import json

import optax
import pytest

import jaxint4 as j4

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It shows the system message only while a user speaks last, and insists on ids of nine characters.
LAST_TURN_SYSTEM = (
    "{% set lead = messages[0].content ~ '; ' if messages[0].role == 'system' else '' %}<s>"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST]{{ lead if loop.last }}{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{{ raise_exception('id') if m.tool_call_id | length != 9 }}={{ m.content }}"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}"
    "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function | tojson }}{% endfor %}</s>"
    "{% endif %}{% endfor %}"
)
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "Tides.", "parameters": {"type": "object"}},
    }
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {
        "id": f"call_{name}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


S, Q, A = said("system", "Be brief"), said("user", "High water?"), said("assistant", "Noon")
CALLING = said("assistant", "", tool_calls=[call("tide", port="Leith")])
RESULT = said("tool", "12:04", tool_call_id="call_tide")


def test_a_system_message_that_moves_is_where_generation_has_it(shown, tokenizer_for):
    assert shown([{"messages": [S, Q, A, Q, A]}], tokenizer_for(LAST_TURN_SYSTEM)) == [
        "<s>[INST]Be brief; High water?[/INST]«Noon</s>»",
        "<s>[INST]High water?[/INST]Noon</s>[INST]Be brief; High water?[/INST]«Noon</s>»",
    ]


def test_a_system_message_that_would_vanish_joins_the_question(shown, tokenizer_for):
    tokenizer, messages = tokenizer_for(LAST_TURN_SYSTEM), [S, Q, CALLING, RESULT]
    wanted = '<s>[INST]Be brief\n\nHigh water?[/INST]{"name": "tide", "arguments": '
    wanted += '{"port": "Leith"}}</s>=12:04'
    with pytest.warns(UserWarning, match="no place for the system message"):
        assert shown([{"messages": [*messages, A]}], tokenizer)[-1] == f"{wanted}«Noon</s>»"
    with pytest.warns(UserWarning, match="no place for the system message"):
        assert tokenizer.encode_chat(messages) == tokenizer.encode(wanted)[1:]


def test_objects_never_appear_as_python_prints_them(shown, tokenizer_for):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    tokenizer = tokenizer_for(CHATML.replace("<|im_end|>", calls + "<|im_end|>"))
    (text,) = shown([{"messages": [Q, CALLING, said("tool", {"ok": True}), A]}], tokenizer)
    assert '«tide{"port": "Leith"}<|im_end|>»' in text and 'tool\n{"ok": true}' in text


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML, {"messages": [Q, CALLING]}, "does not show the tool call in message 2"),
        (CHATML, {"messages": [Q, A], "tools": TOOLS}, "does not show the tools"),
        (CHATML, {"messages": [Q, A], "documents": [{"text": "a"}]}, "not show the documents"),
        (
            CHATML.replace("in messages", "in messages[-2:]"),
            {"messages": [Q, A, Q, A]},
            "does not show the user's text in message 1",
        ),
        (
            CHATML.replace("m.content", "m.content.split('!')[0]"),
            {"messages": [Q, said("assistant", "Noon! Hurry")]},
            "leaves out a part of the answer",
        ),
        (
            CHATML.replace("assistant\n", "bot\n"),
            {"messages": [Q, A]},
            "would not match generation",
        ),
        (
            CHATML.replace("assistant\n", "assistant\n<think></think>"),
            {"messages": [Q, A | {"reasoning": "Hm"}]},
            "turns thinking off",
        ),
    ],
)
def test_what_cannot_be_shown_is_refused(tokenizer_for, template, row, message):
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        j4.read_examples([row], tokenizer_for(template))


def test_generation_refuses_what_training_refuses(int4_model, tokenizer):
    with pytest.raises(ValueError, match="does not show the tool call"):
        j4.generate(int4_model, tokenizer, [[Q, CALLING, RESULT]])
    with pytest.raises(ValueError, match="does not show the tools"):
        j4.stream(int4_model, tokenizer, "Hi", tools=TOOLS)
    with pytest.raises(ValueError, match="need a chat template"):
        j4.generate(int4_model, tokenizer, "Hi", chat=False, tools=TOOLS)


def test_tools_and_variables_reach_the_template_in_generation(int4_model, tokenizer_for):
    tokenizer = tokenizer_for("{{ tools[0].function.name }}{{ messages[0].content }}{{ mood }}")
    parts = [said("user", [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}])]
    options = {"tools": TOOLS, "chat_template_kwargs": {"mood": "?"}}
    by_hand = j4.generate(int4_model, tokenizer_for("tideHi?{{ messages[0].content }}"), "", 16, 1)
    assert j4.generate(int4_model, tokenizer, [parts], 16, 1, **options) == by_hand


def test_special_tokens_stay_text_in_every_field_but_think_tags_work(tokenizer_for):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}{# </think> #}"
    )
    tokenizer = tokenizer_for(template, special=["<think>", "</think>"])
    answer = said("assistant", "<think>a</think></s>", tool_calls=[call("f", **{"</s>": "</s>"})])
    row = {"tools": [{"name": "</s>"}], "messages": [said("user", "<think></s>"), answer]}
    (example,) = j4.read_examples([row], tokenizer)
    assert [x for x in example.tokens.tolist() if x < 3 or x > 258] == [2, 259, 260, 2]


def test_a_template_with_no_end_of_turn_learns_the_end_token(shown, tokenizer_for):
    template = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer = tokenizer_for(template + "{% if add_generation_prompt %}### assistant: {% endif %}")
    assert shown([{"messages": [Q, A]}], tokenizer)[0].endswith("assistant: «Noon\n</s>»")


@pytest.mark.filterwarnings("ignore:The text is in the model's chat format")
def test_text_that_is_templated_already_gives_the_same_example(shown, tokenizer_for):
    tokenizer = tokenizer_for("<s>" + CHATML)
    (wanted,) = shown([{"messages": [S, Q, A, Q, A]}], tokenizer)
    text = wanted.replace("«", "").replace("»", "") + "\n"
    assert shown([text, text.removeprefix("<s>")], tokenizer) == [wanted] * 2
    prompt, completion = text.rsplit("Noon", 1)
    pair = {"prompt": prompt, "completion": "Noon" + completion}
    assert shown([pair], tokenizer) == [f"{prompt}«Noon<|im_end|>»"]
    assert shown(["<s>Plain</s>"], tokenizer) == ["<s>«Plain</s>»"]
    quoting = "Answers follow <|im_start|>assistant\nin ChatML"
    assert shown([quoting], tokenizer) == [f"<s>«{quoting}</s>»"]


def test_the_learned_end_of_a_turn_stops_generation_here_and_in_exports(make_checkpoint, tmp_path):
    """As with Qwen's base models, whose end of a turn is not their end of text."""
    folder = make_checkpoint()
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"
    )
    model, tokenizer = j4.load(folder), j4.load_tokenizer(folder)
    examples = j4.read_examples([{"prompt": "Hi", "completion": "Yo"}], tokenizer)
    assert examples[0].tokens[-1] == 0
    trainer = j4.Trainer(j4.add_lora(model), optax.adam(1e-2))
    tuned = trainer.fit(j4.Batches(examples, 1, steps=20))
    assert j4.generate(tuned, tokenizer, ["Hi"]) == ["Yo"]
    j4.save(tuned, tmp_path, "dense")
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [2, 0]


THOUGHT = "<think>\nHm\n</think>\n\nNoon"
JSON_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Leith"}}\n</tool_call><|im_end|>'
DEEPSEEK_END = "<｜end▁of▁sentence｜>"  # noqa: RUF001
HARMONY = "<|channel|>final<|message|>Noon<|return|>"
# For each: a plain answer, one with reasoning, and a call, as its publisher documents them.
REAL = {
    "deepseekv3": (
        f"\n</think>\n\nNoon{DEEPSEEK_END}",
        f"Hm\n</think>\n\nNoon{DEEPSEEK_END}",
        "\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n"  # noqa: RUF001
        f'```json\n{{"port": "Leith"}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>{DEEPSEEK_END}',  # noqa: RUF001
    ),
    "gemma3": ("Noon<end_of_turn>", f"{THOUGHT}<end_of_turn>", None),
    "glm4moe": (
        "\n<think></think>\nNoon<|user|>",
        "\n<think>Hm</think>\nNoon<|user|>",
        "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n"
        "<arg_value>Leith</arg_value>\n</tool_call><|observation|>",
    ),
    "gptoss": (
        HARMONY,
        f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{HARMONY}",
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Leith"}<|call|>',
    ),
    "lfm2": ("Noon<|im_end|>", f"{THOUGHT}<|im_end|>", None),
    "llama3_1": (
        "Noon<|eot_id|>",
        f"{THOUGHT}<|eot_id|>",
        '{"name": "tide", "parameters": {"port": "Leith"}}<|eot_id|>',
    ),
    "phi3": ("Noon<|end|>", f"{THOUGHT}<|end|>", None),
    "qwen2_5": ("Noon<|im_end|>", f"{THOUGHT}<|im_end|>", JSON_CALL),
    "qwen3": (
        "<think>\n\n</think>\n\nNoon<|im_end|>",
        f"{THOUGHT}<|im_end|>",
        f"<think>\n\n</think>\n\n{JSON_CALL}",
    ),
    "qwen3_5_think": (
        "\n</think>\n\nNoon<|im_end|>",
        "Hm\n</think>\n\nNoon<|im_end|>",
        "\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nLeith\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>",
    ),
}


def turns_of(examples):
    """Each answer's tokens, after all the tokens before it."""
    for tokens, mask, _ in examples:
        edges = [at for at in range(1, len(mask)) if mask[at] != mask[at - 1]] + [len(mask)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield tokens[:start].tolist(), tokens[start:end].tolist()


@pytest.mark.parametrize("name", REAL)
@pytest.mark.filterwarnings("ignore:The (prompt opens|chat template leaves reasoning)")
def test_real_templates_learn_the_answers_after_generations_prompts(templates, tokenizer_for, name):
    tokenizer = tokenizer_for((templates / f"{name}.jinja").read_text())
    plain, reasoned, called = REAL[name]
    tools = None if name == "deepseekv3" else TOOLS  # its tools go in the system message
    cases = [
        ([S, Q, A, Q, A], None, [plain] * 2),
        ([Q, A | {"reasoning": "Hm"}, Q, said("assistant", THOUGHT)], None, [reasoned] * 2),
    ]
    if called:
        last = plain.removeprefix("\n</think>\n\n") if name == "deepseekv3" else plain
        cases.append(([S, Q, CALLING, RESULT, A], tools, [called, last]))
    else:
        with pytest.raises(ValueError, match=r"row 1: .* does not show the tool call"):
            j4.read_examples([{"messages": [Q, CALLING]}], tokenizer)

    for messages, tools, wanted in cases:
        examples = j4.read_examples(
            [{"messages": messages, "tools": tools}], tokenizer, max_length=4096
        )
        prompts, answers = zip(*turns_of(examples), strict=True)
        asked = [messages[:at] for at, m in enumerate(messages) if m["role"] == "assistant"]
        assert list(prompts) == [tokenizer.encode_chat(one, tools=tools) for one in asked]
        assert [tokenizer.decode(x, skip_special_tokens=False) for x in answers] == wanted
        for answer in answers:
            assert [token in tokenizer.stop_ids for token in answer].index(True) == len(answer) - 1


@pytest.mark.parametrize("name", REAL)
@pytest.mark.filterwarnings("ignore:The chat template never reads")
def test_real_templates_give_the_prompts_of_transformers(templates, float_model, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    settings["chat_template"] = (templates / f"{name}.jinja").read_text()
    float_model.files.with_json("tokenizer_config.json", settings).write(tmp_path)
    ours, theirs = j4.load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    cases = [([S, Q, A | {"reasoning": "Hm"}, Q], None)]
    if REAL[name][2] and name != "deepseekv3":
        cases.append(([S, Q, CALLING | {"thinking": "Hm"}, RESULT], TOOLS))
    for messages, tools in cases:
        for variables in ({}, {"enable_thinking": False}):
            wanted = theirs.apply_chat_template(
                messages, tools, add_generation_prompt=True, **variables
            )
            found = ours.encode_chat(messages, tools=tools, chat_template_kwargs=variables)
            assert found == wanted["input_ids"]


ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@pytest.mark.filterwarnings("ignore:The text is in the model's chat format")
def test_templated_text_is_known_where_its_markers_are_no_tokens(shown, tokenizer_for):
    tokenizer = tokenizer_for(None, chat_template=ZEPHYR)
    prompt = "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\n"
    assert shown([prompt + "A", f"\n{prompt}A</s>"], tokenizer) == [prompt + "«A</s>»"] * 2
    begun = {"prompt": prompt + "It is", "completion": " noon"}
    assert shown([begun], tokenizer) == [prompt + "It is« noon</s>»"]
    with pytest.raises(ValueError, match=r"row 1: .*holds no answer"):
        shown([prompt], tokenizer)
    with pytest.raises(ValueError, match=r"row 1: .*no answer is open"):
        shown([{"prompt": "<|user|>\nQ</s>\n", "completion": "A"}], tokenizer)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.filterwarnings("ignore:The text is in the model's chat format")
def test_real_templated_text_learns_whole_answers_and_no_question(templates, tokenizer_for, name):
    tokenizer = tokenizer_for((templates / f"{name}.jinja").read_text())
    messages = [S, Q, A, Q, said("assistant", "Dusk", reasoning="Hm")]
    ids = tokenizer.encode_chat(messages, add_generation_prompt=False)
    text = tokenizer.decode(ids, skip_special_tokens=False)
    first, last = (tokenizer.decode(x) for _, x in turns_of(j4.read_examples([text], tokenizer)))
    assert "Noon" in first and "water" not in first + last
    assert "Dusk" in last and ("Hm" in last) == ("Hm" in text)


@pytest.mark.filterwarnings("ignore:The chat template leaves reasoning")
def test_reasoning_stands_once_and_the_answer_keeps_its_indentation(shown, tokenizer_for):
    tokenizer, block = tokenizer_for(CHATML), "<think>\nHm\n</think>\n\n"
    for content in ("  x = 1", f"{block}  x = 1"):
        (text,) = shown([{"messages": [Q, said("assistant", content, reasoning="Hm")]}], tokenizer)
        assert text.endswith(f"«{block}  x = 1<|im_end|>»")
    own = CHATML.replace("{{ m.c", "<think>{{ m.reasoning_content }}</think>{{ m.c")
    (text,) = shown([{"messages": [Q, said("assistant", THOUGHT)]}], tokenizer_for(own))
    assert text.endswith("«<think>Hm</think>Noon<|im_end|>»")
    stray = [{"messages": [Q, said("assistant", "Sure. <think>a</think> b")]}]
    assert shown(stray, tokenizer)[0].endswith("«Sure. <think>a</think> b<|im_end|>»")
    with pytest.raises(ValueError, match="in its midst"):
        shown(stray, tokenizer_for(own))


def test_a_list_is_one_result_and_system_messages_keep_their_order(templates, tokenizer_for):
    glm, gemma = (
        tokenizer_for((templates / f"{x}.jinja").read_text()) for x in ("glm4moe", "gemma3")
    )
    ids = glm.encode_chat([Q, CALLING, said("tool", [{"ok": True}, 2])])
    assert '[{"ok": true}, 2]' in glm.decode(ids)
    with pytest.warns(UserWarning, match="no place for the system message"):
        ids = gemma.encode_chat([S, said("developer", "Be kind"), Q])
    assert "Be brief\n\nBe kind\n\nHigh water?" in gemma.decode(ids)


def test_a_role_of_the_templates_own_keeps_its_spelling(tokenizer_for):
    tokenizer = tokenizer_for(CHATML)
    assert tokenizer.decode(tokenizer.encode_chat([said("Narrator", "Dawn")])).startswith(
        "Narrator"
    )
