"""The web page: what the controls say, what the picture shows and what Download saves must agree."""

import base64
import io
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import psutil
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect

from faceage.errors import FaceageError
from faceage.generation.synthetic_image import COMPOSITE_XMP
from faceage.imaging.procedural_faces import draw_face
from faceage.inference import app
from tests.helpers import compute_mean_difference, draw_jpeg, encode_image, wait_until


@contextmanager
def start_app(*models):
    web_app = app.WebApp([str(model) for model in models])
    server = uvicorn.Server(uvicorn.Config(web_app.build_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield web_app, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def draw_group_photo():
    photo = Image.new("RGB", (520, 280), "steelblue")
    photo.paste(draw_face(0, 30).resize((180, 180)), (10, 50))
    photo.paste(draw_face(1, 30), (250, 10))
    return encode_image(photo, "PNG")


def choose_file(page, name, content):
    page.get_by_label("Photo or video").set_input_files({"name": name, "mimeType": "", "buffer": content})


def download_file(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def assert_agreement(page, expected_name, expected_image, age):
    """The controls say `age`, and both the picture and the download are `expected_image`."""
    name, content = download_file(page)
    assert name == expected_name
    assert compute_mean_difference(Image.open(io.BytesIO(content)), expected_image) < 0.1
    expect(page.get_by_label("Target age")).to_have_value(str(age))
    expect(page.get_by_label("Age slider")).to_have_attribute("aria-valuetext", str(age))
    expect(page.locator("#caption")).to_contain_text(f"At {age}")
    shown = base64.b64decode(page.get_by_alt_text("Result").get_attribute("src").partition(",")[2])
    expected = encode_image(expected_image, quality=88)
    assert compute_mean_difference(Image.open(io.BytesIO(shown)), Image.open(io.BytesIO(expected))) < 0.1


def assert_error(page, message):
    expect(page.get_by_role("status")).to_contain_text(message)
    expect(page.get_by_alt_text("Result")).to_be_hidden()
    expect(page.get_by_role("button", name="Download")).to_be_disabled()


@pytest.mark.browser
def test_controls_picture_and_download_agree(model, models_directory, tmp_path, page):
    script_errors = []
    page.on("pageerror", lambda error: script_errors.append(error))
    group_photo = draw_group_photo()
    photo = encode_image(draw_face(2, 30), "PNG")
    with start_app(models_directory / "acgan", tmp_path / "absent") as (web_app, address):
        page.goto(address)
        expect(page.get_by_label("Target age")).to_have_value("60")

        # A drop on the pane. Faces are numbered on the picture, and the largest is selected.
        transfer = page.evaluate_handle(
            """bytes => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], "<b>é.png"));
                return transfer;
            }""",
            list(group_photo),
        )
        page.get_by_text("Drop a photo").dispatch_event("drop", {"dataTransfer": transfer})
        expect(page.locator("#markers span")).to_have_text(["1", "2"])
        expect(page.locator("#face option")).to_have_text(["Face 1", "Face 2", "All faces"])
        expect(page.locator("#markers .selected")).to_have_text("2")
        expect(page.get_by_alt_text("Attention mask")).to_be_visible()

        # The slider moves while the next photo loads. The face number does not carry over.
        pending_routes = []
        page.route("**/options", lambda route: pending_routes.append(route), times=1)
        choose_file(page, "me.png", photo)
        expect(page.get_by_role("status")).to_contain_text("Finding the faces in me.png")
        expect(page.get_by_role("button", name="Download")).to_be_disabled()
        expect(page.get_by_alt_text("Result")).to_be_hidden()
        page.get_by_label("Age slider").press("End")
        pending_routes[0].continue_()
        assert_agreement(page, "me_80.png", model.age(photo, 80), 80)
        expect(page.locator("#face option")).to_have_text(["Face 1"])
        assert len(web_app.uploads) == 1

        for text in ("90", "10", ""):
            page.get_by_label("Target age").fill(text)
            assert_error(page, "Enter a target age from 18 to 80.")
        page.get_by_label("Target age").fill("40")
        page.get_by_label("Present age").fill("40")
        assert_agreement(page, "me_40.png", Image.open(io.BytesIO(photo)), 40)
        page.get_by_label("Present age").fill("")

        page.get_by_label("Model").select_option(index=1)
        assert_error(page, "absent is neither")
        page.get_by_label("Model").select_option(index=0)
        assert_agreement(page, "me_40.png", model.age(photo, 40), 40)

        choose_file(page, "empty.jpg", b"")
        assert_error(page, "empty.jpg: unreadable: the file is empty")
        choose_file(page, "<i>blank.png", encode_image(Image.new("RGB", (64, 64)), "PNG"))
        assert_error(page, "<i>blank.png: no face was found. Use a photo")

        choose_file(page, "group.png", group_photo)
        page.get_by_label("Face").select_option("1")
        assert_agreement(page, "group_40.png", model.age(group_photo, 40, face=1), 40)
        web_app.delete_upload(*web_app.uploads)
        page.get_by_label("Age slider").press("Home")
        assert_error(page, "expired")
    assert script_errors == []


@pytest.mark.browser
def test_cyclegan_ages_video_and_expiry(models_directory, page, monkeypatch):
    frames = [draw_face(0, 30).rotate(angle) for angle in range(3)]
    animation = encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:])
    with start_app(models_directory / "cyclegan") as (web_app, address):
        page.goto(address)
        choose_file(page, "me.jpg", draw_jpeg())
        expect(page.locator("#caption")).to_contain_text("At 7")
        expect(page.get_by_text("Under 18 the result is only a head")).to_be_visible()
        page.get_by_label("Target age").fill("10")
        page.get_by_label("Age slider").press("ArrowRight")
        expect(page.get_by_label("Target age")).to_have_value("60")
        page.get_by_label("Age slider").press("Home")

        choose_file(page, "me.gif", animation)
        name, content = download_file(page)
        assert name == "me_60.gif" and COMPOSITE_XMP in content
        assert Image.open(io.BytesIO(content)).n_frames == 3
        expect(page.get_by_label("Target age")).to_have_attribute("min", "60")

        monkeypatch.setattr(app, "UPLOAD_TTL_SECONDS", 1)
        choose_file(page, "me.jpg", draw_jpeg())
        assert_error(page, "me.jpg has expired")
        wait_until(lambda: not web_app.uploads)


def test_server_validates_requests(models_directory, monkeypatch):
    frames = [draw_face(0, 30).rotate(angle) for angle in range(2)]
    animation = encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:])
    with (
        start_app(models_directory / "cyclegan") as (web_app, address),
        httpx.Client(base_url=address, timeout=120, trust_env=False) as client,
    ):
        upload_id = client.put("/uploads?name=a.gif", content=animation).json()["id"]
        for path in ("/preview", "/download"):
            response = client.post(path, json={"model": 0, "upload": upload_id, "age": 7})
            assert response.status_code == 400 and "under 18" in response.text
        for body in ({"model": 1}, {"model": 0, "age": "old"}, {"model": 0, "face": "left"}):
            assert client.post("/preview", json=body).status_code == 400
        assert client.get("/", headers={"Host": "other.invalid"}).status_code == 400

        for _ in range(app.MAX_UPLOAD_COUNT):
            client.put("/uploads", content=b"x")
        assert upload_id not in web_app.uploads
        monkeypatch.setattr(app, "MAX_FILE_BYTES", 9)
        assert "a.mp4 is over" in client.put("/uploads?name=a.mp4", content=bytes(10)).text


def test_busy_port_names_the_option(models_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(FaceageError, match="--port"):
        app.serve_app([str(models_directory / "acgan")], listener.getsockname()[1])


def test_app_command_serves_on_loopback_and_stops_on_sigint(models_directory):
    script = "from faceage.flows.cli import main; main()"
    command = [sys.executable, "-c", script, "app", "--model", models_directory / "acgan"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Open")).split()[1]
            assert "Drop a photo" in httpx.get(address, timeout=120, trust_env=False).text
            connections = psutil.Process(process.pid).net_connections()
            assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
