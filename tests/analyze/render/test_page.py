import io
import itertools

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models

from fixtures.browser import chromium
from tapreport.analyze.render.html import write_html
from tapreport.analyze.result.charts import HeatMap, Strip
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.result.timelines import Timeline, Timelines, Token
from tapreport.tap.format.records import Checkpoint
from tests.glm53 import write as write_glm53
from tests.toy import TWINS, Ask, Toy, record, scale

pytestmark = pytest.mark.slow

SPLIT = scale(3, 4, "two", "L1.kv")
HOSTILE = "\"'><img src=x onerror=alert(1)><script>alert(1)</script></td></table><!--"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a tap's page, and fails if the page asks for anything or logs an error."""
    path, trouble = tmp_path / "report.html", []
    page = browser.new_page(viewport={"width": 1000, "height": 400}, offline=True)
    page.on("request", lambda request: request.url.startswith(path.as_uri()) or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())

    def open_page(*args):
        assert cli(*args, "--html", path).err == ""
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def lane(cell):
    return cell.locator("xpath=../th").inner_text()


def test_the_page_shows_where_the_fault_is(tap, show):
    page = show(record(tap, TWINS, SPLIT, ranks=2))
    assert page.inner_text("h1").startswith("FAULT twins split at L1.kv")
    first = page.locator("#heat .at-first")
    assert (lane(first), first.get_attribute("title").startswith("position 5 · L1.kv")) == ("L1", True)
    assert page.locator("#heat td:is(.over, .high, .gross)").count() == 1
    assert page.locator("#heat td.same").count() > 30
    assert page.locator("#strip tbody th").all_inner_texts() == ["rank 0", "rank 1"]
    assert page.locator("#strip .at-first").get_attribute("title").startswith("step 4 ")
    assert page.locator("#tokens h3").all_inner_texts() == ["two", "one", "other"]
    assert page.locator("#tokens article").first.locator("li[title*=gap] i").count() == 8
    assert page.locator("#tokens .named").first.get_attribute("title").startswith("step 4 · position 5")


def test_one_rank_draws_its_twins(tap, show):
    page = show(record(tap, TWINS, SPLIT, scale(1.0001, 2, "two", "L2.kv")))
    assert [lane(cell) for cell in page.locator("#heat td:is(.low, .near)").all()] == ["L2"]
    assert [lane(cell) for cell in page.locator("#heat td.gross").all()] == ["L1"]


def test_clicking_a_finding_goes_to_its_cell(tap, show):
    page = show(record(tap, TWINS, SPLIT, scale(np.nan, 6, "other", "L2.mlp.in"), scale(0, 8, "one", "picks")))
    places = []
    for link in page.locator("#findings a").all():
        link.click()
        cell = page.locator("td:target")
        assert 0 <= cell.bounding_box()["y"] < 400
        places.append((lane(cell), cell.get_attribute("title").split(" · ")[0]))
    assert places == [("L1", "position 5"), ("L2", "position 6"), ("rank 0", "step 8")]


def test_clean_and_inconclusive_pages(tap, tmp_path, show):
    page = show(record(tap, ranks=2))
    assert (page.inner_text("#verdict"), page.locator(".at-first").count()) == ("CLEAN", 0)
    (tap / "tap-rank1.jsonl").unlink()
    page = show(tap)
    assert page.inner_text("#verdict") == "INCONCLUSIVE"
    assert {lane(cell) for cell in page.locator("#strip td.unbounded").all()} == {"rank 1"}
    Toy(tmp_path / "idle").recorder.close()
    assert "nothing to check" in show(tmp_path / "idle").inner_text("h1")


def test_a_glm53_page(tap, show):
    page = show(write_glm53(tap, ("cps", "L1.moe_experts.in0", 2), 7))
    assert [lane(cell) for cell in page.locator("#heat td.unsized, #strip .at-first").all()] == ["L1", "rank 2"]


def test_a_diffs_page(tap, tmp_path, show):
    page = show("diff", record(tmp_path / "good", TWINS), record(tap, TWINS, scale(3, 4, "other", "L1.kv")))
    page.locator("#findings a").first.click()
    cell = page.locator("#heat td:target.at-first")
    assert (page.inner_text("#verdict"), lane(cell)) == ("FAULT", "L1")
    assert page.locator("#strip .at-first").get_attribute("title").startswith("step 4 ")
    assert page.locator("#tokens article").first.locator("li[title*=gap] i").count() == 8


def test_hostile_text_stays_text(tap, tmp_path, show):
    vocabulary = {f"<b id=x>{i}": i for i in range(64)}
    Tokenizer(models.WordLevel(vocabulary, "<b id=x>0")).save(str(tmp_path / "tokenizer.json"))
    record(tap, [Ask("one"), Ask(HOSTILE)], scale(3, 4, HOSTILE, "L1.kv"), head={"model": HOSTILE, "run": HOSTILE})
    file = tap / "tap-rank0.jsonl"
    file.write_text(file.read_text().replace("L1.kv", '\\"></title><img src=y>'))
    page = show(tap, "--tokenizer", tmp_path)
    assert page.locator("img, script, #x").count() == 0
    assert page.locator("#tokens h3").first.inner_text() == HOSTILE
    assert page.locator("#tokens li code").first.inner_text().startswith("<b id=x>")
    assert page.title() == 'FAULT: twins split at "></title><img src=y>'


def luminance(rgb):
    linear = np.where((c := np.array(rgb[:3]) / 255) <= 0.04045, c / 12.92, ((c + 0.055) / 1.055) ** 2.4)
    return linear @ (0.2126, 0.7152, 0.0722)


COLOURS = """() => [...document.querySelectorAll("main *")]
    .filter(e => [...e.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
    .map(e => {
        const numbers = text => text.match(/[\\d.]+/g).map(Number);
        let behind = e;
        while (numbers(getComputedStyle(behind).backgroundColor)[3] === 0) behind = behind.parentElement;
        return [numbers(getComputedStyle(e).color), numbers(getComputedStyle(behind).backgroundColor)];
    })"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_reads_in_light_and_dark_and_without_colour_vision(tap, show, scheme):
    page = show(record(tap, TWINS, SPLIT))
    page.emulate_media(color_scheme=scheme)
    pairs = [(luminance(ink), luminance(paper)) for ink, paper in page.evaluate(COLOURS)]
    assert (pairs[0][1] < 0.1) == (scheme == "dark")
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5  # WCAG AA
    legend = page.locator(".legend").first
    legend.scroll_into_view_if_needed()
    boxes = {
        name: legend.locator(f".{name}").bounding_box() for name in ("same", "low", "near", "over", "high", "gross")
    }
    session = page.context.new_cdp_session(page)
    for sight in ("deuteranopia", "protanopia", "tritanopia", "achromatopsia"):
        session.send("Emulation.setEmulatedVisionDeficiency", {"type": sight})
        pixels = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), float)
        patches = [pixels[int(b["y"]) + 3 :, int(b["x"]) + 3 :][:7, :10].reshape(-1, 3) for b in boxes.values()]
        assert [bool(patch.std(0).max() > 3) for patch in patches] == [False] * 3 + [True] * 3  # stripes
        for side in (patches[:3], patches[3:]):
            assert all(np.abs(a.mean(0) - b.mean(0)).max() > 12 for a, b in itertools.combinations(side, 2)), sight


def test_no_run_makes_a_page_of_5_mb(tmp_path):
    """100,000 steps on 64 ranks, with every cell, list and text as large as the page lets it be."""
    text, steps = '"' * 5000, 100_000
    heat = HeatMap([Checkpoint(f"{text}{layer}{text}", layer) for layer in range(220)], text)
    strip = Strip(range(64))
    for step in range(steps):
        strip.add(step, range(64) if step % 500 == 0 else (0,))
    for pos in range(10**9 << 10, (10**9 + 128) << 10, 1 << 10):
        heat.add(pos, np.full(220, 123.456), 0.0123)
    findings = [
        Finding("k", "fault", f"{step % 99}{text}", text, step=step, rank=step % 64, req=text, next=text)
        for step in range(0, steps, 7)
    ]
    tokens = [Token(step, step, 123_456, 0.123456) for step in range(steps)]

    class Source(list):
        def ids(self, containing):
            return iter(self)

        def timeline(self, req):
            return Timeline(req, list(range(steps)), tokens)

    source = Source(f"{text}{i}" for i in range(100))
    timelines, tables = Timelines(source, decode=lambda ids: text), [Table(text, [[text]] * 500)]
    checks = [Coverage(text, bool(i % 2), reason=text) for i in range(500)]
    facts = {f"{i}{text}": text for i in range(500)}
    result = Result(findings, checks, facts=facts, tables=tables, timelines=timelines, heat=heat, strip=strip)
    write_html(result, path := tmp_path / "report.html")
    assert path.read_text().count("<td") > 110 * 128
    assert path.stat().st_size < 5_000_000


def test_a_page_that_cannot_be_written_is_refused(tap, cli):
    record(tap)
    for path, cause in [(tap, "is a folder"), (tap / "no/a.html", "not exist"), (tap / "tap-rank0.jsonl", "overwrite")]:
        result = cli(tap, "--html", path)
        assert (result.code, cause in result.err) == (2, True)
    assert cli(tap).code == 0
