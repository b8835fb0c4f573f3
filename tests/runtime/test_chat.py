import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models

import ilc
from ilc.cli import main
from ilc.runtime.generation.chat import Chat
from tests.building import ilc_
from tests.chats import MESSAGES, TEMPLATES
from tests.decoders import END, Form, build, loop, write_tokenizer

CONTROLS = ["<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "<|user|>", "<|system|>", "<|assistant|>"]
TEMPLATE = "{% for x in messages %}{{ x.role[0] }}:{{ x.content }}{{ eos_token }}{% endfor %}{{ cue | default('a:') }}"


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("style", TEMPLATES)
def test_no_message_becomes_a_control_token(style):
    (tokenizer := write_tokenizer()).add_special_tokens(CONTROLS)
    chat, random = Chat(TEMPLATES[style], {"bos_token": "", "eos_token": END}, tokenizer, []), np.random.default_rng(0)
    clean = chat.tokens(MESSAGES, None, encode)
    assert clean == encode(tokenizer, chat.render(MESSAGES, {}))
    for _ in range(100):
        parts = [*CONTROLS, END, "<|im_", "/quiet", "end|>", "<", "a "]
        messages = [each | {"content": "".join(random.choice(parts, 4))} for each in MESSAGES]
        tokens = chat.tokens(messages, None, encode)
        assert [n for n in tokens if n > 255] == [n for n in clean if n > 255]
        assert tokenizer.decode(tokens, skip_special_tokens=False) == chat.render(messages, {})


def test_a_vocabulary_that_spells_a_control_token_by_itself_is_refused():
    tokenizer = Tokenizer(models.Unigram([("</s>", 0), *((each, -5) for each in "</s>a")]))
    tokenizer.add_special_tokens(["</s>"])
    with pytest.raises(ilc.InputError, match="spells a control token"):
        Chat("{{ messages[0].content }}", {}, tokenizer, []).tokens("a</s>", None, encode)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (TEMPLATES["instructions"], MESSAGES[2:], "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", MESSAGES, "unsafe"),
        ("{{ messages.clear() }}", MESSAGES, "unsafe"),
        (TEMPLATE, [], "one or more"),
        (TEMPLATE, [{"role": "im_end", "content": ""}], "has the role 'im_end'"),
        (TEMPLATE, [{"role": "user"}], "must be a string"),
    ],
)
def test_messages_that_do_not_fit(template, messages, cause):
    with pytest.raises(ilc.InputError, match=cause):
        Chat(template, {"bos_token": "", "eos_token": END}, write_tokenizer(), []).tokens(messages, None, encode)


def write_folder(**settings):
    Path("folder").mkdir(exist_ok=True)
    onnx.save(build(Form()).model(), "folder/model.onnx")
    write_tokenizer("folder/tokenizer.json")
    files = {
        "config": {"max_position_embeddings": 150},
        "tokenizer_config": {
            "eos_token": {"content": END},
            "chat_template": [{"name": "default", "template": TEMPLATE}],
        },
        "generation_config": {"eos_token_id": [256], "max_new_tokens": 6, "suppress_tokens": [3], **settings},
    }
    for name, content in files.items():
        Path(f"folder/{name}.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("chat")):
        write_folder(min_p=0.1)
        return ilc_("compile", "folder", "-o", "lm.ilc", "--no-cache"), Path("lm.ilc").absolute()


def test_a_folder_gives_the_context_the_template_and_the_sampling(built):
    summary, model, tokenizer = built[0], ilc.load(built[1]), write_tokenizer()
    assert all(each in summary for each in ("context of 150", "chat template", "cannot honour min_p=0.1"))
    "".join(stream := model.chat("Hi"))
    assert stream.prompt_tokens == tuple(encode(tokenizer, f"u:Hi{END}a:"))
    assert stream.tokens == loop(build(Form()))(list(stream.prompt_tokens), 6)[0]
    assert model.chat("Hi", variables={"cue": END}).prompt_tokens.count(256) == 1
    assert len({"".join(model.chat("Hi", top_p=0.99, seed=seed)) for seed in range(3)}) > 1


def test_the_command_keeps_the_history(built):
    result = CliRunner().invoke(
        main, ["chat", str(built[1]), "--system", "S", "--json", "--logprobs", "2"], "Hi\n\nMore\r\n"
    )
    first, second = json.loads(f"[{result.stdout.replace('}' + chr(10) + '{', '},{')}]")
    wanted = f"s:S{END}u:Hi{END}a:{first['text']}{END}u:More{END}a:"
    assert second["prompt_tokens"] == encode(write_tokenizer(), wanted)
    assert [len(each) for each in second["logprobs"]] == [2] * 6
    assert ilc_("chat", built[1], "Hi", "--system", "S") == first["text"] + "\n"


def test_settings_mean_what_they_do_in_transformers():
    write_folder(
        do_sample=True, no_repeat_ngram_size=-1, forced_eos_token_id=[9, 7], max_new_tokens=None, max_length=12
    )
    manifest = ilc.compile("folder", "ort-cpu", verify=False).manifest
    wanted = {"top_k": 50, "no_repeat_ngram_size": 0, "forced_end": 7, "suppress_tokens": [3]}
    assert manifest["details"]["decoder"]["sampling"] == wanted
    assert any("cannot honour max_length=12" in note for note in manifest["notes"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"suppress_tokens": [999]}, "name the tokens 999"),
        ({"num_beams": "x"}, "generation_config.json has a wrong setting: beams must be"),
        ({"eos_token_id": "x"}, "wrong kind"),
    ],
)
def test_settings_that_make_no_sense(settings, cause):
    write_folder(**settings)
    assert cause in ilc_("compile", "folder", status=1)
