"""The page, in Chromium, with a file for a microphone."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.asr.serving.running import encoded, speech

HOSTILE = '<img src=x onerror="alert(1)">' + "long" * 30
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    voice = tmp_path_factory.mktemp("microphone") / "voice.wav"
    voice.write_bytes(encoded(speech(8)))
    microphone = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={voice}"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, *microphone])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """At a phone's width. No test may cause a script error, break the CSP, or load from elsewhere."""
    context = browser.new_context(viewport={"width": 360, "height": 740}, permissions=["microphone"])
    page = context.new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: re.search("Security Policy|Trusted", message.text) and faults.append(message))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request))
    yield page
    context.close()
    assert not faults


def visit(page, running):
    page.goto(running.url)
    expect(button(page, "Record")).to_be_enabled()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, name, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a file").click()
    chooser.value.set_files({"name": name, "mimeType": "audio/wav", "buffer": data})


def drop(page, name, data):
    script = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: transfer, bubbles: true}));
    }"""
    page.evaluate(script, [name, list(data)])


def test_words_play_when_clicked_and_all_text_stays_text(page, served):
    audio = encoded(speech(4))
    expected = served.post(audio, response_format="verbose_json", timestamp_granularities="word").json()
    visit(page, served)
    choose(page, HOSTILE, audio)
    expect(page.locator("#activity")).to_have_text("Click a word to hear it.")
    assert page.locator("#words").text_content() == expected["text"] and page.locator("h2").text_content() == HOSTILE
    assert not page.locator("img, b").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    number, word = next((number, word) for number, word in enumerate(expected["words"]) if word["start"] > 1)
    words = page.locator("#words").get_by_role("button")
    words.nth(number).click()
    expect(page.locator("audio")).to_have_js_property("paused", True)
    start, end = page.locator("audio").evaluate("audio => [audio.played.start(0), audio.played.end(0)]")
    assert start == pytest.approx(word["start"] - 0.15, abs=0.01) and end >= word["end"]
    page.keyboard.press("ArrowLeft")
    expect(words.nth(number - 1)).to_be_focused()

    drop(page, HOSTILE, b"no audio")
    expect(page.get_by_role("alert")).to_contain_text(f"{HOSTILE}: The audio can't be used: it is not audio")
    expect(button(page, "Try again")).to_be_hidden()
    assert not page.locator("img").count() and page.evaluate("document.documentElement.scrollWidth") <= 360

    text = f"<b>&amp; 你好 {HOSTILE}"  # As a model with those symbols might write.
    words = [{"word": word, "start": 0, "end": 1} for word in ("<b>&amp;", "你", "好")]
    page.route("**/transcriptions", lambda route: route.fulfill(json={"text": text, "words": words}))
    drop(page, "a.sph", b"no browser plays this")
    expect(page.locator("#activity")).to_have_text("This browser can't play the file.")
    assert page.locator("#words").text_content() == text and not page.locator("img, b").count()


def test_with_a_key_speech_shows_live_and_the_page_outlives_its_server(page, start, monkeypatch):
    monkeypatch.setattr("asr.serving.server.STREAMS_GRACE", 0)
    running = start(key="k/=")
    page.goto(running.url)
    for key in "wrong", "k/=":
        page.get_by_label("API key").fill(key)
        button(page, "Use key").click()
        expect(page.locator("#problem-text")).to_have_text("That is not this server's key." if key == "wrong" else "")
    button(page, "Record").click()
    expect(page.locator("#partial")).to_have_text(re.compile(r"\S"))
    button(page, "Stop").click()
    expect(page.locator("#activity")).to_have_text("Click a word to hear it.")
    assert page.locator("audio").evaluate("audio => audio.duration") > 0.6

    button(page, "Record").click()
    expect(page.locator("#partial")).to_have_text(re.compile(r"\S"))
    running.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server is stopping")
    expect(page.locator("#status")).to_contain_text("Can't reach the server")
    expect(page.locator("#words")).not_to_be_empty()
    expect(button(page, "Record")).to_be_disabled()

    running = start(key="k/=", port=running.port)
    button(page, "Try again").click()
    expect(page.locator("#activity")).to_have_text("Click a word to hear it.")
    expect(page.locator("#status")).to_have_text("Ready: tiny")
    assert running.service.answered == 1 and page.locator("#problem").is_hidden()


def test_a_model_that_does_not_stream_transcribes_the_recording_when_it_stops(page, hybrid):
    visit(page, hybrid)
    expect(page.locator("#abilities")).to_contain_text("doesn't stream")
    button(page, "Record").click()
    expect(page.get_by_role("alert")).to_have_text("The recording stopped at the server's limit.")
    expect(page.locator("#words")).not_to_be_empty()

    page.context.clear_permissions()
    button(page, "Record").click()
    expect(page.get_by_role("alert")).to_contain_text("The microphone is blocked")


def test_a_page_of_another_origin_is_not_served(browser, served, hybrid):
    script = """async ([url, streamUrl, bytes]) => {
        const body = new FormData();
        body.append("file", new Blob([new Uint8Array(bytes)]));
        await fetch(url + "/v1/audio/transcriptions", {method: "POST", body, mode: "no-cors"}).catch(() => {});
        return new Promise((resolve) => {
            const socket = new WebSocket(streamUrl);
            socket.onopen = () => resolve(true);
            socket.onerror = () => resolve(false);
        });
    }"""
    with browser.new_context(bypass_csp=True) as context:
        page = context.new_page()
        for origin, is_own in (hybrid, False), (served, True):
            page.goto(f"{origin.url}/health")
            before = served.service.answered
            assert page.evaluate(script, [served.url, served.stream_url, list(encoded(speech(0.1)))]) == is_own
            assert served.service.answered - before == is_own
