"""A photo as people save it gives the picture that they see, at the size that transformers gives it."""

import struct
import zlib
from unittest import mock

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image, ImageFile

from foredraft import ForedraftError
from foredraft.engines.bundle.image_sizing import Budget, Fill, Tiles
from foredraft.runtime.images.decoding import checked_size, upright
from foredraft.runtime.images.recent import Recent
from vision import picture, saved

CLEAN = picture(12, 9).resize((96, 72))
GREY = CLEAN.convert("L")
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}


def read(content):
    checked_size(content, "It")
    return np.asarray(upright(content, "It")).astype(int)


def turned(orientation, kind, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(CLEAN.transpose(Image.Transpose[TURNS[orientation]]), kind, exif=exif, **options)


def half_clear(mode):
    """Its left half is transparent, over colours that must not show."""
    image = CLEAN.convert("RGBA")
    image.putalpha(Image.fromarray(np.broadcast_to(np.repeat(np.uint8([0, 255]), 48), (72, 96))))
    expected = np.array(CLEAN if mode == "RGBA" else GREY.convert("RGB"))
    expected[:, :48] = 255
    return saved(image.convert(mode)), expected


FINE = {"quality": 98, "subsampling": 0}
FILES = {
    **{f"jpeg turned {number}": (turned(number, "JPEG", **FINE), CLEAN) for number in TURNS},
    "png turned": (turned(6, "PNG"), CLEAN),
    "webp turned": (turned(8, "WEBP", lossless=True), CLEAN),
    "progressive": (saved(CLEAN, "JPEG", progressive=True, **FINE), CLEAN),
    "cmyk": (saved(CLEAN.convert("CMYK"), "JPEG", **FINE), CLEAN),
    "with a video after it": (saved(CLEAN, "JPEG", **FINE) + b"\0\0\0\x18ftypmp42" * 50, CLEAN),
    "with a depth map": (saved(CLEAN, "MPO", save_all=True, append_images=[GREY], **FINE), CLEAN),
    "alpha": half_clear("RGBA"),
    "grey with alpha": half_clear("LA"),
    "grey": (saved(GREY, "JPEG", quality=98), GREY.convert("RGB")),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
    "palette": (saved(CLEAN.quantize(), "GIF"), CLEAN.quantize().convert("RGB")),
    "animated": (saved(CLEAN, "WEBP", lossless=True, save_all=True, append_images=[GREY]), CLEAN),
    "bmp": (saved(CLEAN, "BMP"), CLEAN),
    "tiff": (saved(CLEAN, "TIFF"), CLEAN),
    "avif": (saved(CLEAN, "AVIF", quality=100, subsampling="4:4:4"), CLEAN),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_clean_picture(name):
    content, expected = FILES[name]
    assert np.abs(read(content) - np.asarray(expected)).mean() < 2


@pytest.mark.parametrize("mode", ["I", "F"])
def test_numbers_without_an_agreed_range_are_refused(mode):
    with pytest.raises(ForedraftError, match="Convert it to 8 bits"):
        read(saved(GREY.convert(mode), "TIFF"))


def claiming(width, height):
    """A PNG whose header gives this size."""
    content = saved(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (claiming(10_000, 10_000), "10000 x 10000 pixels, and the limit is 70 million"),
        (claiming(60_000, 60_000), "too many pixels"),
        (saved(CLEAN, "JPEG")[:-300], "cut short"),
        (saved(CLEAN, "JPEG", progressive=True)[:-300], "cut short"),
        (saved(CLEAN)[:-300], "cut short"),
        (saved(CLEAN, "WEBP")[:-300], "cut short"),
        (b"", "none of the formats"),
        (b"\0\0\0\x18ftypheic" + bytes(100), "HEIC"),
        (saved(CLEAN, "EPS"), "none of the formats"),  # for which Pillow would start Ghostscript
        (np.zeros((4, 4, 3), np.uint8), "fromarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_it_is_decoded(content, message):
    decoding = mock.patch.object(ImageFile.ImageFile, "load", side_effect=SystemExit)
    with decoding, pytest.raises(ForedraftError, match=message):
        checked_size(content, "It")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about damaged metadata
@pytest.mark.parametrize("name", ["jpeg turned 6", "png turned", "webp turned", "palette", "bmp", "tiff", "avif"])
def test_no_cut_gives_a_part_of_the_picture_and_no_damage_gives_a_raw_error(name):
    content, _ = FILES[name]
    random = np.random.default_rng(0)
    for length in random.integers(len(content) * 9 // 10, size=15):
        with pytest.raises(ForedraftError):
            read(content[:length])
    for at in random.integers(200, size=30):
        try:
            assert read(content[:at] + random.bytes(2) + content[at + 2 :]).shape[2] == 3
        except ForedraftError as error:
            assert str(error).startswith("It ")


SIZES = [*(2 ** np.random.default_rng(0).uniform(5.5, 12, size=(300, 2))).astype(int).tolist(), [512, 512], [48, 48]]


def test_sizes_are_those_of_qwens_processor():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    sizing = Budget(32, 65536, 2048 * 32**2)
    for width, height in SIZES:
        expected = smart_resize(height, width, 32, sizing.least_pixels, sizing.most_pixels)
        assert sizing.layout(width, height).views == [expected[::-1]], (width, height)


def test_sizes_are_those_of_gemma_4s_processor():
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    for width, height in SIZES:
        expected = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
        assert Fill(48, 280, (280,)).layout(width, height).views == [expected[::-1]], (width, height)


def test_tiles_are_those_of_smolvlms_processor():
    sizing = Tiles(8, 32, 128, True, "", "", "")
    processor = transformers.SmolVLMImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    for width, height in SIZES[:100]:
        size = width // 16, height // 16
        found = processor([[Image.new("RGB", size)]], return_row_col_info=True)
        assert sizing.layout(*size).tile_grid == (found["cols"][0][0], found["rows"][0][0]), size


@pytest.mark.parametrize("sizing", [Budget(32, 65536, 512 * 32**2), Fill(48, 70, (70,))], ids=["budget", "fill"])
@pytest.mark.parametrize("size", [(1, 1), (1, 60_000), (60_000, 1), (8000, 8000)], ids=str)
def test_any_shape_fits_the_encoder(sizing, size):
    ((width, height),) = sizing.layout(*size).views
    assert (
        width % sizing.cell == height % sizing.cell == 0 < width * height // sizing.cell**2 <= sizing.most_view_tokens
    )


def test_what_was_used_longest_ago_is_dropped():
    kept, computed = Recent(4, len), []
    for key in ("aa", "bb", "aa", "c", "aa", "bb", "too long", "too long"):
        assert kept.get(key, lambda key=key: computed.append(key) or key) == key
    assert computed == ["aa", "bb", "c", "bb", "too long"]
