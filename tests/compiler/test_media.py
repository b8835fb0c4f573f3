"""Photos, recordings and text files as people have them, and pictures out."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import ilc
from ilc.data.items import Takes, items_in
from ilc.data.media import read_photo, read_sound
from ilc.data.outputs import write_picture
from ilc.runtime.signature import Dimension, Signature, TensorSpec
from tests.building import f32

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TEXT = Takes(Signature((), (), {}), {"text": {}})


def saved(image, name="photo.png", **options):
    image.save(name, **options)
    return Path(name)


def test_photos_come_upright_and_in_colour():
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned a quarter to the right
    np.testing.assert_array_equal(read_photo(saved(Image.fromarray(PIXELS), exif=exif), 3), np.rot90(PIXELS, -1))
    grey = PIXELS[..., 0]
    for image in (
        Image.fromarray(grey),
        Image.fromarray(grey.astype(np.uint16) * 257),
        Image.fromarray(grey).convert("P"),
    ):
        np.testing.assert_array_equal(read_photo(saved(image), 3), np.dstack([grey] * 3))
    alpha = np.uint8(np.arange(8) % 2 * 255) + 0 * grey
    found = read_photo(saved(Image.fromarray(np.dstack([PIXELS, alpha]))), 3)
    np.testing.assert_array_equal(found, np.where(alpha[..., None], PIXELS, 255))
    cyan = read_photo(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "print.jpg"), 3)
    np.testing.assert_allclose(cyan[0, 0], [0, 255, 255], atol=2)


def test_damaged_and_enormous_files_are_named():
    whole = saved(Image.fromarray(np.tile(PIXELS, (20, 20, 1))), "whole.jpg").read_bytes()
    png = saved(Image.fromarray(PIXELS)).read_bytes()
    header = b"IHDR" + struct.pack(">2I", 10_000, 10_000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for data, message in ((whole[:-900], "cut short"), (b"", "damaged"), (b"<html>", "damaged"), (huge, "megapixels")):
        Path("bad.jpg").write_bytes(data)
        with pytest.raises(ilc.InputError, match=f"bad.jpg.*{message}"):
            read_photo(Path("bad.jpg"), 3)
    for name in ("bad.wav", "bad.flac"):
        soundfile.write(name, np.random.default_rng(0).uniform(-1, 1, 20000), 8000)
        for data in (Path(name).read_bytes()[:9000], b"RIFF", b""):
            Path(name).write_bytes(data)
            with pytest.raises(ilc.InputError, match=f"{name} is damaged"):
                read_sound(Path(name), 30)
    soundfile.write("piped.flac", np.zeros(20000), 8000)
    whole = Path("piped.flac").read_bytes()
    with pytest.raises(ilc.InputError, match="no length in its header"):
        read_sound(Path("piped.flac"), 30, whole[:22] + bytes(4) + whole[26:])


def test_a_wav_file_from_a_pipe_is_whole():
    soundfile.write("piped.wav", np.full(100, 0.5), 8000)
    data = Path("piped.wav").read_bytes()
    Path("piped.wav").write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert read_sound(Path("piped.wav"), 30)[0].tolist() == [[0.5]] * 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_as_editors_save_them(encoding, ending):
    Path("lines.txt").write_bytes(ending.join(["größer ", "", 'a, "b"\u2028c', "1"]).encode(encoding))
    assert [x.read()["text"] for x in items_in(Path("lines.txt"), TEXT)] == ["größer", 'a, "b"\u2028c', "1"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "größer".encode("cp1252"), "not in UTF-8"),
        ("a.txt", b"\n \n", "holds no text"),
        ("a.txt", b"good\t1\nbad\t0\n", "has a tab"),
        ("a.tsv", b"text\tlabel\ngood\t1\nbad\t0\n", "holds numbers"),
        ("a.tsv", b"a\tb\nc\n", "line 2"),
        ("a.csv", b"a,b\n", "is not named as text"),
        ("a.jpg", b"", "holds photos, and the model takes text"),
    ],
)
def test_text_that_could_be_misread_is_refused(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(ilc.InputError, match=message):
        items_in(Path(name), TEXT)


def test_pairs_lose_a_spreadsheet_s_quotes_and_no_others():
    Path("pairs.tsv").write_text('"a ""b"""\t"c" or "d"\n"e\tf\n')
    assert [[*x.read().values()] for x in items_in(Path("pairs.tsv"), TEXT)] == [['a "b"', '"c" or "d"'], ['"e', "f"]]


def test_a_folder_gives_only_the_files_of_the_model_s_kind():
    for name in ("in/b/1.JPG", "in/a.png", "in/._a.png", "in/labels.txt", "in/labels.npy", "in/Thumbs.db"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    photos = Signature((TensorSpec("x", "uint8", (1, "h", "h", 3)),), (), {"h": Dimension(1, None, 99)})
    assert [x.file.as_posix() for x in items_in(Path("in"), Takes(photos, {}))] == ["in/a.png", "in/b/1.JPG"]


def test_pictures_of_each_range_and_layout():
    planes = f32(PIXELS).transpose(2, 0, 1)[None]
    for y in (PIXELS[None], planes, planes / 255, planes / 127.5 - 1, f32(PIXELS) / 255):
        write_picture(Path("out.png"), {"y": y, "score": f32([1])}, None, None)
        np.testing.assert_array_equal(Image.open("out.png"), PIXELS)
    with pytest.raises(ilc.OptionError, match="--range"):
        write_picture(Path("out.png"), {"y": planes * 9}, None, None)
    write_picture(Path("out.png"), {"y": planes * 9}, None, [0, 255 * 9])
    np.testing.assert_array_equal(Image.open("out.png"), PIXELS)
    classes = PIXELS[..., 0] % 5
    write_picture(Path("out.png"), {"y": f32(np.eye(5)[classes]).transpose(2, 0, 1)[None]}, None, None)
    colours = np.asarray(Image.open("out.png")).reshape(-1, 3)
    assert len({*map(bytes, colours)}) == len({*zip(map(bytes, colours), classes.flat, strict=True)}) == 5
