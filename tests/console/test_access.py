"""The console with a token, on a phone, and by keyboard."""

from playwright.sync_api import expect

from console.actions import PRODUCT, A, B, in_cells, open_table, press, run, settle, show
from support.servers import start

OVERFLOW = """() => [document.documentElement, document.querySelector("#view")]
    .map((element) => element.scrollWidth - element.clientWidth)"""


def test_the_token_dialog_shows_its_own_error(open_console):
    with start(token="sesame", read_token="peek") as guarded:
        page = open_console(guarded, viewport={"width": 390, "height": 844})
        for token, problem in [("wrong", "The token is wrong"), ("sésame", "ASCII")]:
            page.fill("#token", token)
            page.press("#token", "Enter")
            expect(page.locator("#token-dialog #token-error")).to_contain_text(problem)
            expect(page.locator("#token-error")).to_be_in_viewport(ratio=1)
        page.fill("#token", " peek ")
        page.press("#token", "Enter")
        expect(page.locator("#devices")).to_contain_text("cpu")
        expect(page.locator("#error")).to_be_hidden()
        page.reload()
        run(page, "CREATE TABLE made AS SELECT 1")
        expect(page.locator("#error")).to_contain_text("read")
        run(page, "SELECT 1")
        with page.expect_download():
            page.click("[data-download=csv]")


def test_every_view_fits_a_phone_and_a_tap_reads_a_value(phone, matrices):
    phone.select_option("#route", "always")
    run(phone, PRODUCT)
    press(phone, "compare")
    assert phone.evaluate(OVERFLOW) == [0, 0]

    show(phone, "Plan")
    assert phone.evaluate(OVERFLOW) == [0, 0]
    assert phone.locator(".plan dl").first.bounding_box()["width"] > 300

    show(phone, "Chart")
    assert phone.evaluate(OVERFLOW) == [0, 0]
    assert phone.locator(".figure .x").first.bounding_box()["height"] >= 11
    phone.touchscreen.tap(*in_cells(phone, 0.7, 0.5))
    expect(phone.locator(".readout")).to_have_text(f"i = 1, j = 3: v = {(A @ B)[1, 3]:g}")

    open_table(phone, "a")
    expect(phone.locator("#view h3")).to_be_in_viewport()
    phone.tap("summary")
    phone.touchscreen.tap(*in_cells(phone, 0.9, 0.9))
    expect(phone.locator(".readout")).to_have_text("i = 2, k = 3: offset = @11")
    assert phone.evaluate(OVERFLOW) == [0, 0]


def test_the_focus_stays_where_the_keyboard_left_it(page, matrices):
    def use(control, key="Enter", then=None):
        control.press(key)
        settle(page)
        expect(then or control).to_be_focused()

    def button(name):
        return page.get_by_role("button", name=name, exact=True)

    def tab(name):
        return page.get_by_role("tab", name=name, exact=True)

    page.fill("#sql", "SELECT i, j, i * j AS v FROM range(15) a(i), range(15) b(j)")
    for name in ("Run", "Next", "Previous", "Time on DuckDB", "Download CSV", "Refresh"):
        use(button(name))
    use(tab("Rows"), "ArrowRight", then=tab("Chart"))
    use(page.get_by_label("across"), "ArrowUp")
    use(button("Explain"))
    for name in ("Upload", "Token"):
        button(name).press("Enter")
        use(page.locator("dialog[open] input").last, "Escape", then=button(name))

    entry = page.locator("#tables .entry[data-key=a]")
    entry.press("Enter")
    expect(entry).to_have_attribute("aria-current", "true")
    expect(entry).to_be_focused()
    page.press("summary", "Enter")
    use(page.get_by_label("show", exact=True), "ArrowDown")
    use(button("Show rows"), then=page.locator("#view"))
    use(page.locator("#history .entry").first, then=page.locator("#sql"))
