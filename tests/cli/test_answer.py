import pytest

import jaxint4 as j4
from jaxint4.cli import answer


@pytest.fixture(scope="module")
def folder(int4_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    j4.save(int4_model, folder)
    return folder


@pytest.mark.parametrize("command", [("generate", "Hi"), ("chat",)])
def test_nothing_is_rounded_unless_asked(run, folder, command, monkeypatch):
    seen = []

    def spy(model, *_, cache, **__):
        seen.append((model.layers[0].q_proj.kernel.format.activations, cache))
        return []

    monkeypatch.setattr(answer, "generate_tokens", spy)
    for flags in [(), ("--activations=int8",), ("--cache=int8",)]:
        assert run(command[0], folder, *command[1:], *flags, stdin="Hi\n")[0] == 0
    assert seen == [(None, None), ("int8", None), (None, "int8")]
