"""The status page, in a real browser, over a real cluster."""

import base64
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import Literal

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from local_cluster import FIXTURES, MARKUP, PATIENCE_SECONDS, LocalCluster, write_checkpoint

BRIEF = f"brief {MARKUP}"
ENDLESS = "endless"
KEY = "sk-right"
ANSWER = re.compile(f"^({re.escape(MARKUP)}\\d+;){{6}}$")

expect.set_options(timeout=PATIENCE_SECONDS * 500)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LocalCluster]:
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.closing(LocalCluster(folder)) as cluster:
        for index in range(4):
            cluster.start_worker(f"w{index}", "--host-name", f"node{index // 2}")
        cluster.start_worker("lone", "--pool", "other")
        cluster.await_etcd()
        cluster.start("coordinator", "coordinator", "--name", "c1")
        for name, tokens, flags in [(BRIEF, 6, "--tp 2 --pp 2"), (ENDLESS, 120_000, "--pool other")]:
            checkpoint = str(write_checkpoint(folder / f"checkpoint-{tokens}", tokens))
            flags += " --load-format dummy --wait"
            cluster.operate("model", "add", checkpoint, "--served-model-name", name, *flags.split())
        yield cluster


@pytest.fixture(scope="module")
def url(cluster: LocalCluster) -> str:
    return cluster.start_router("router")


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=[only_loopback])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """It fails the test on an exception, a breach of the page's policy, or a request to another host."""
    page = browser.new_page(locale="en-US")
    errors: list[str] = []
    requests: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []
    assert [request for request in requests if not request.startswith("http://127.0.0.1:")] == []


def model_card(page: Page, name: str) -> Locator:
    return page.locator(".model").filter(has=page.get_by_role("heading", name=name, exact=True))


def figure(page: Page, name: str) -> Locator:
    return page.locator("#summary > div").filter(has_text=name).locator("dd")


def say(page: Page, model: str, message: str) -> None:
    page.get_by_label("Model").select_option(model)
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def test_it_shows_which_worker_holds_which_layers(page: Page, url: str) -> None:
    page.goto(url)
    expect(page.locator("#connection")).to_have_text("live")
    expect(figure(page, "Replicas")).to_have_text("2 of 2")
    expect(figure(page, "Workers")).to_have_text("5")
    expect(page.locator("#key-form")).to_be_hidden()

    status = page.request.get(f"{url}/status")
    [replica] = [replica for replica in status.json()["replicas"] if replica["model"] == BRIEF]
    stages = model_card(page, BRIEF).locator(".stage")
    expect(stages).to_have_count(2)
    for stage, ranks in zip(stages.all(), (replica["ranks"][:2], replica["ranks"][2:]), strict=True):
        first, end = ranks[0]["layers"]
        expect(stage.locator(".worker strong")).to_have_text([rank["worker"] for rank in ranks])
        expect(stage.locator(".layers i")).to_have_count(end - first)
        expect(stage.locator(".range")).to_have_text(
            f"Layers {first}–{end - 1}" if end > first + 1 else f"Layer {first}"
        )
    expect(model_card(page, ENDLESS).locator(".stage")).to_have_text(re.compile("^Layers 0–3lone"))
    assert "127.0.0.1" not in status.text() and "checkpoint-" not in status.text()
    assert "access-control-allow-origin" not in status.headers


def test_markup_in_names_questions_and_answers_stays_text(page: Page, url: str) -> None:
    page.goto(url)
    expect(page.locator(".model h2")).to_have_text([BRIEF, ENDLESS])
    expect(page.locator("option")).to_have_text([BRIEF, ENDLESS])
    say(page, BRIEF, MARKUP)
    expect(page.locator(".note")).to_contain_text("6 tokens")
    expect(page.locator(".message.user")).to_have_text(MARKUP)
    expect(page.locator(".message.assistant")).to_have_text(ANSWER)
    expect(page.locator("main img, main script, .message *")).to_have_count(0)
    assert page.title() == "Flotilla"

    with page.expect_request("**/chat/completions") as second:
        say(page, BRIEF, "And then?")
    answer = page.locator(".message.assistant").first.text_content()
    sent = (second.value.post_data_json or {})["messages"]
    assert [message["content"] for message in sent] == [MARKUP, answer, "And then?"]


def test_the_policy_would_stop_markup_that_a_script_let_through(browser: Browser, url: str) -> None:
    with browser.new_page() as page:
        page.goto(url)
        attempt = "markup => { try { document.body.innerHTML = markup } catch (error) { return error.message } }"
        assert "TrustedHTML" in page.evaluate(attempt, MARKUP)


def test_an_answer_streams_shows_as_throughput_and_can_be_stopped(page: Page, url: str) -> None:
    page.goto(url)
    say(page, ENDLESS, "Go on")
    expect(page.locator(".message.assistant")).to_contain_text(MARKUP)
    expect(figure(page, "Running")).to_have_text("1")
    expect(figure(page, "Tokens/s")).not_to_have_text("0")
    expect(page.locator("#chart polyline")).not_to_have_attribute("points", re.compile(",100$"))
    expect(page.get_by_label("Model")).to_have_value(ENDLESS)

    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped")
    expect(figure(page, "Running")).to_have_text("0")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".message")).to_have_count(0)


def test_it_asks_for_a_key_and_says_when_the_router_is_gone(page: Page, cluster: LocalCluster) -> None:
    page.goto(cluster.start_router("guarded", "--api-key", KEY))
    for key, complaint in [("sk-wröng", "ASCII"), ("sk-wrong", "did not accept")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.locator(".model")).to_have_count(0)
    page.get_by_label("API key").fill(f" {KEY} ")
    page.keyboard.press("Enter")
    expect(figure(page, "Workers")).to_have_text("5")
    page.reload()
    say(page, BRIEF, "Hello")
    expect(page.locator(".message.assistant")).to_have_text(ANSWER)

    cluster.kill("guarded")
    expect(page.locator("#connection")).to_have_text("the router does not answer")
    say(page, BRIEF, "Anyone?")
    expect(page.locator(".note.error")).to_be_visible()


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_it_fits_a_phone(page: Page, url: str, scheme: Literal["light", "dark"], is_dark: bool) -> None:
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme=scheme)
    page.goto(url)
    say(page, BRIEF, "x" * 300)
    expect(page.locator(".message.assistant")).to_have_text(ANSWER)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert all((int(channel) < 128) == is_dark for channel in re.findall(r"\d+", background))


def test_it_shows_the_load_of_each_expert_rank(page: Page, url: str, cluster: LocalCluster) -> None:
    for name in ("e0", "e1"):
        cluster.start_worker(name, "--pool", "experts")
    checkpoint = str(write_checkpoint(cluster.folder / "experts", 6, "qwen3_moe"))
    flags = "--served-model-name sparse --pool experts --ep 2 --redundant-experts 2 --load-format dummy --wait"
    cluster.operate("model", "add", checkpoint, *flags.split())
    page.goto(url)
    card = model_card(page, "sparse")
    expect(card.locator(".experts")).to_contain_text("8 experts a layer · 2 redundant · ep 2")
    expect(card.locator(".loads i")).to_have_count(8)
    expect(model_card(page, BRIEF).locator(".experts, .loads")).to_have_count(0)

    say(page, "sparse", "Hello")
    expect(card.locator(".loads i").last).to_have_attribute("title", re.compile(r"^Layer 3, expert rank 1: \d\.\d\d "))
    expect(card.locator(".experts")).to_contain_text("busiest rank at")
    cluster.operate("experts", "pin", "sparse")
    expect(card.locator(".experts .badge")).to_have_text("pinned")

    cluster.operate("model", "remove", "sparse")
    for name in ("e0", "e1"):
        cluster.kill(name)
    expect(figure(page, "Workers")).to_have_text("5")


def test_it_sends_pictures(page: Page, url: str, cluster: LocalCluster) -> None:
    checkpoint = shutil.copytree(FIXTURES / "qwen2_vl", cluster.folder / "sighted")
    (checkpoint / "generation_config.json").write_text('{"max_new_tokens": 6, "do_sample": false}')
    cluster.start_worker("eye", "--pool", "sighted")
    flags = "--served-model-name sighted --pool sighted --load-format dummy --wait"
    cluster.operate("model", "add", str(checkpoint), *flags.split())
    photo = (checkpoint / "images/exact.png").read_bytes()
    page.goto(url)

    def choose(name: str, content: bytes) -> None:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Picture", exact=True).click()
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})

    choose("<b>photo.png", photo)
    choose("unwanted.png", photo)
    page.get_by_role("button", name="Remove unwanted.png").click()
    with page.expect_request("**/chat/completions") as request:
        say(page, "sighted", "What is it?")
    expect(page.locator(".note")).to_contain_text("6 tokens")
    sent = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(photo).decode()}"}}
    [message] = (request.value.post_data_json or {})["messages"]
    assert message["content"] == [sent, {"type": "text", "text": "What is it?"}]
    expect(page.locator(".message.user").get_by_alt_text("<b>photo.png")).to_have_js_property("naturalWidth", 140)
    expect(page.locator("#chat-pictures *, main b")).to_have_count(0)

    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "cut.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
    }"""
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Message").evaluate(paste, list(photo[:500]))
    say(page, "sighted", "")
    expect(page.locator(".note.error")).to_contain_text("damaged PNG")

    cluster.operate("model", "remove", "sighted")
    cluster.kill("eye")
    expect(figure(page, "Workers")).to_have_text("5")


def test_it_follows_workers_that_come_and_go(page: Page, url: str, cluster: LocalCluster) -> None:
    page.goto(url)
    endless, spare = model_card(page, ENDLESS), page.locator("#workers")
    expect(endless.locator(".worker strong")).to_have_text("lone")
    cluster.start_worker("idler", "--pool", "unused")
    expect(spare.locator(".worker")).to_contain_text("idleridle")

    cluster.kill("lone")
    expect(figure(page, "Replicas")).to_have_text(re.compile("^1 of"))
    expect(endless.locator(".badge").first).to_have_text("pending")
    cluster.start_worker("heir", "--pool", "other")
    expect(endless.locator(".worker strong")).to_have_text("heir")
    expect(endless.locator(".replica .badge")).to_have_text(["serving"])

    cluster.kill("etcd")
    expect(page.locator("#connection")).to_have_text("etcd does not answer")
    expect(endless.locator(".worker strong")).to_have_text("heir")
