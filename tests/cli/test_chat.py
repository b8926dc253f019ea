import io
import os
import re
import subprocess
import sys

import pytest

from chatting import TEMPLATE, greedy_answer, recite, save_chat_model, user
from qsdk._cli import chat, running
from support import save_with_letters, tiny_llama


@pytest.fixture
def talk(tmp_path, qsdk_command, monkeypatch):
    """Gives the answers and the notes."""

    def run(typed, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        monkeypatch.setattr(chat, "note", (notes := []).append)
        status, text = qsdk_command("chat", tmp_path, "--max-new-tokens", 12, "--kv-cache-dtype", "float32", *options)
        assert status == 0, text
        return text.splitlines(), notes[1:]

    run.model, run.tokenizer = save_chat_model(tmp_path)
    return run


def test_each_answer_is_the_models_own_and_only_what_is_new_is_read(talk):
    answers, notes = talk(b"one\n\ntwo\n/clear\nthree\n/exit\nfour\n", "--system", "be brief")
    system = {"role": "system", "content": "be brief"}
    asked = [[user("one")], [user("one"), {"role": "assistant", "content": answers[0]}, user("two")], [user("three")]]
    assert answers == [greedy_answer(talk.model, talk.tokenizer, [system, *turns], 12) for turns in asked]
    (first, _), (_, cached), _ = (map(int, re.search(r"after (\d+).* (\d+) cached", n).groups()) for n in notes)
    assert cached >= first // 16 * 16 > 0 and all("tokens/s" in note for note in notes)


def test_a_full_context_drops_the_oldest_turns_and_a_message_too_long_is_left_out(talk):
    answers, notes = talk(b"first\n" * 6 + b"q" * 200 + b"\nrefuse\nlast\n", "--context", 96)
    assert len(answers) == 7 and any("oldest messages were dropped" in note for note in notes)
    assert "holds only 96" in notes[-3 - ("dropped" in notes[-2])] and any("not that" in note for note in notes)


def test_ctrl_c_stops_an_answer_and_the_talk_goes_on_from_what_was_said(talk, monkeypatch):
    shown, show = [], running.Printer._show

    def interrupting(printer, delta):
        shown.append(show(printer, delta))
        if len(shown) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(running.Printer, "_show", interrupting)
    first, second = talk(b"one\ntwo\n")[0]
    turns = [user("one"), {"role": "assistant", "content": first}, user("two")]
    assert len(first) == 3 and second == greedy_answer(talk.model, talk.tokenizer, turns, 12)


def test_lines_from_a_windows_file_are_messages_and_one_that_is_no_utf_8_is_left_out(talk):
    answers, notes = talk(b"\xef\xbb\xbfone\r\ncaf\xe9\n")
    assert answers == [greedy_answer(talk.model, talk.tokenizer, [user("one")], 12)]
    assert "left out: it is not UTF-8 text, at character 4" in notes[-1]


def test_a_model_without_a_chat_template_is_refused(qsdk_command, tmp_path):
    status, text = qsdk_command("chat", save_with_letters(tiny_llama(), tmp_path))
    assert status == 1 and "no chat template" in text


def test_help_and_a_mistyped_command_are_not_sent_to_the_model(talk):
    answers, notes = talk(b"/help\n/claer\n/usr is what\n")
    assert answers == [greedy_answer(talk.model, talk.tokenizer, [user("/usr is what")], 12)]
    assert "/clear" in notes[0] and "no command /claer" in notes[1]


def test_a_thought_goes_to_standard_error_and_not_into_the_history(talk, tmp_path, monkeypatch):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("assistant\n{%", "assistant\n<think>{%"))
    prompts, thoughts = recite(monkeypatch, talk.tokenizer, "hm</think>\n\nParis"), []
    monkeypatch.setattr(running.Printer, "_think", lambda _, thought: thoughts.append(thought))
    assert talk(b"one\ntwo\n", "--max-new-tokens", 99)[0] == ["Paris"] * 2 and "".join(thoughts) == "hm" * 2
    assert "assistant\nParis<|im_end|>" in prompts[1]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_a_pasted_text_of_several_lines_is_one_message(tmp_path):
    model, tokenizer = save_chat_model(tmp_path)
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "qsdk", "chat", tmp_path, "--max-new-tokens", "12", "--kv-cache-dtype", "float32"]
    streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(terminal)

        def typed(keys):
            while b"\x1b[?2004h" not in os.read(keyboard, 4096):  # the prompt asks for pastes to be marked
                pass
            os.write(keyboard, keys)

        try:
            answers = []
            for keys in (b"\x1b[200~one\r\rtwo\x1b[201~\r", b"/clear\r", b"one\r\rtwo\r", b"\x04"):
                typed(keys)
                answers += [process.stdout.readline()[:-1]] if b"one" in keys else []
            assert answers == [greedy_answer(model, tokenizer, [user("one\n\ntwo")], 12)] * 2
            assert (process.stdout.read(), process.wait(60)) == ("", 0)
        finally:
            process.kill()
            os.close(keyboard)
