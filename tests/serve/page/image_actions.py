"""Image files, the ways in which a user brings them to the page, and where they end up."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.serve.page.actions import button

LIMITS = {"max_tokens": 2304, "pixels_per_token": 32, "max_bytes": 20 * 2**20, "max_pixels": 10**8, "max_count": 4}
DROP = """(target, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    const fire = (type) => target.dispatchEvent(new DragEvent(type, { dataTransfer, bubbles: true, cancelable: true }));
    return [fire("dragover"), fire("drop")];
}"""
COPY = """async ([png, text]) => {
    const item = { "image/png": new Blob([new Uint8Array(png)], { type: "image/png" }) };
    if (text) item["text/plain"] = new Blob([text], { type: "text/plain" });
    await navigator.clipboard.write([new ClipboardItem(item)]);
}"""
IN_STORE = """(use) => new Promise((resolve) => {
    indexedDB.open("strata").onsuccess = ({ target: { result: database } }) => {
        const transaction = database.transaction("images", "readwrite");
        const request = use(transaction.objectStore("images"));
        transaction.oncomplete = () => resolve(request.result);
        database.close();
    };
})"""


def encoded(image, file_format="PNG", **options):
    file = BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def plain(colour, file_format="PNG"):
    return encoded(Image.new("RGB", (48, 32), colour), file_format)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def form_of(page):
    return page.locator("#composer")


def pick(form, files, mime_type="image/png"):
    """Picks files, which are given by name. The browser is told that all have one type, as by a wrong extension."""
    with form.page.expect_file_chooser() as chooser:
        button(form, "Add images or text files").click()
    chooser.value.set_files([{"name": name, "mimeType": mime_type, "buffer": data} for name, data in files.items()])


def drop(target, files):
    is_left_to_browser = target.evaluate(DROP, [[name, list(data)] for name, data in files.items()])
    assert is_left_to_browser == [False, False]


def paste(page, png, text=""):
    page.evaluate(COPY, [list(png), text])
    page.keyboard.press("Control+V")


def expect_images(scope, names):
    """Waits until `scope` shows just these images. Names come first, since it may still show as many others."""
    images = scope.locator(".thumbnail img")
    for index, name in enumerate(names):
        expect(images.nth(index)).to_have_attribute("alt", name)
        expect(images.nth(index)).not_to_have_js_property("naturalWidth", 0)
    expect(images).to_have_count(len(names))
    expect(scope.locator(".thumbnail")).to_have_count(len(names))


def in_store(page, call):
    """Calls a method of the page's image store, such as `count()`, and returns the result."""
    return page.evaluate(f"({IN_STORE})((store) => store.{call})")


def parts(message):
    """Returns the texts of a message in a request, and the bytes of its images."""
    if isinstance(message["content"], str):
        return [message["content"]]
    return [part["text"] if part["type"] == "text" else file_of(part) for part in message["content"]]


def file_of(part):
    header, _, data = part["image_url"]["url"].partition(",")
    file = base64.b64decode(data, validate=True)
    assert (part["type"], header) == ("image_url", f"data:{Image.open(BytesIO(file)).get_format_mimetype()};base64")
    return file
