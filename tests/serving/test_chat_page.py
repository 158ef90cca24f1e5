"""The chat page in headless Chromium."""

import shutil

import pytest
from test_http import Scripted, serving, wait_for

pytestmark = pytest.mark.slow
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
MARKUP = '<img src="data:," onerror="document.title=1"> <b>é</b>\n<script>document.title=2</script>'


def test_a_conversation(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    backend = Scripted(tmp_path)
    with serving(backend, key="sesame") as site, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(site.url)
        box, turns, button = page.get_by_label("Message"), page.locator("#log p"), page.locator("#send")

        def say(text):
            expect(button).to_have_text("Send")
            box.fill(text)
            box.press("Enter")

        def last_prompt():
            return backend.tokenizer.decode(backend.added[-1][0], skip_special_tokens=True)

        say("Hello")
        expect(box).to_have_value("Hello")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        say("Hello")
        expect(turns).to_have_text(["Hello", "The sky is blue."])
        expect(page.get_by_role("heading")).to_have_text("tiny")

        backend.script = MARKUP
        say("<i>More</i>")
        expect(turns).to_have_text(["Hello", "The sky is blue.", "<i>More</i>", MARKUP])
        assert page.locator("#log p *").count() == 0 and page.title() == "meshlm"
        assert last_prompt() == "user: Hello|assistant: The sky is blue.|user: <i>More</i>|assistant:"
        page.screenshot(path=tmp_path / "chat.png")

        backend.paused = True
        page.get_by_role("button", name="New chat").click()
        say("Again")
        wait_for(lambda: backend.open)
        assert last_prompt() == "user: Again|assistant:"
        page.get_by_role("button", name="Stop").click()
        wait_for(lambda: not backend.open)
        expect(turns).to_have_count(0)
        assert not errors
