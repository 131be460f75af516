"""Which files are one image, and which are re-saved copies of a reference."""

import shutil

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from skimage import data

from stt_lib import search
from stt_lib.datasets.benchmarks import sample
from stt_lib.media.directories import scan_directory
from stt_lib.support.staleness import hash_file
from tests.media.photos import ASTRONAUT, CAT, COFFEE, ROCKET, write_animation, write_clip
from tests.miniatures import write_raw_file

pillow_heif.register_heif_opener()  # to write them

PHOTO = Image.fromarray(data.coffee()).resize((531, 357))


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "photos" / "export").mkdir(parents=True)
    return tmp_path / "photos"


@pytest.fixture
def search_settings(model):
    return {"encoder": model("Siglip"), "precision": "float32", "frames": 3}


@pytest.fixture
def list_groups(directory, file_metadata):
    def list_groups():
        files, groups = scan_directory(directory, "both"), {}
        for file, key in zip(files, file_metadata.get_duplicate_keys(files), strict=True):
            groups.setdefault(key, []).append(file.id)
        return sorted(groups.values())

    return list_groups


@pytest.mark.parametrize("variant", ["comment", "profile", "rotated", "png", "tif", "bmp", "webp", "jxl"])
def test_equal_pixels_are_one_image(directory, list_groups, variant):
    PHOTO.save(directory / "a.jpg")
    pixels, exif = Image.open(directory / "a.jpg").convert("RGB"), Image.Exif()
    if variant == "comment":
        PHOTO.save(directory / "b.jpg", comment="tagged later", progressive=True)
    elif variant == "profile":
        PHOTO.save(directory / "b.jpg", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    elif variant == "rotated":
        exif[0x0112] = 6
        pixels.rotate(90, expand=True).save(directory / "b.png", exif=exif)
    elif variant == "jxl":
        (directory / "b.jxl").write_bytes(imagecodecs.jpegxl_encode(np.asarray(pixels), effort=1))
    else:
        pixels.save(directory / f"b.{variant}", lossless=True, method=0)
    pixels.putpixel((9, 9), (0, 0, 255))
    pixels.save(directory / "c.png")
    assert [[name[0] for name in group] for group in list_groups()] == [["a", "b"], ["c"]]


def test_files_that_differ_only_after_the_first_frame_are_two_images(directory, list_groups):
    for name, last in {"a": COFFEE, "b": ROCKET}.items():
        write_animation(directory / f"{name}.png", [ASTRONAUT, last])
        write_animation(directory / f"{name}.tif", [CAT, last])
    assert len(list_groups()) == 4


def test_a_clip_with_other_metadata_is_one_clip(directory, list_groups):
    path = write_clip(directory / "a.mp4", [CAT] * 10 + [COFFEE] * 10)
    with av.open(str(path)) as source, av.open(str(directory / "b.mov"), "w") as copy:
        copy.metadata["title"], stream = "tagged later", copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    assert list_groups() == [["a.mp4", "b.mov"]]


@pytest.mark.parametrize("name", ["IMG_1.JPG", "img_1.jpeg", "IMG_1.HEIC", "export/IMG_1.jpg"])
def test_a_raw_file_and_its_rendered_image_are_one(directory, file_metadata, name):
    shutil.copy(write_raw_file(directory / "IMG_1.dng", CAT), directory / "copy.DNG")
    square = Image.fromarray(CAT[:, 16:80])  # the camera was set to square, and to vivid or to monochrome
    ImageEnhance.Color(square).enhance(1.3 if "/" in name else 0).save(directory / name)
    assert file_metadata.get_duplicate_keys(scan_directory(directory)) == [hash_file(directory / name)] * 3


@pytest.mark.parametrize("look", ["grey", "night"])
@pytest.mark.parametrize("camera_jpeg", ["IMG_1.JPG", "jpeg/IMG_1.JPG", None])
def test_a_graded_export_is_not_its_raw_file(directory, list_groups, look, camera_jpeg):
    write_raw_file(directory / "IMG_1.dng", CAT)
    sample.STYLES[look][0](Image.fromarray(CAT)).save(directory / "export" / "IMG_1.jpg")
    if camera_jpeg:
        (directory / "jpeg").mkdir()
        Image.fromarray(CAT).save(directory / camera_jpeg)
    groups = list_groups()
    assert len(groups) == 2 and ["export/IMG_1.jpg"] in groups


def test_a_raw_file_joins_only_one_image(directory, list_groups):
    write_raw_file(directory / "IMG_1.dng", CAT)
    Image.fromarray(CAT).save(directory / "IMG_1.JPG")
    ImageEnhance.Contrast(Image.fromarray(CAT)).enhance(1.3).save(directory / "export" / "IMG_1.jpg")
    assert list_groups() == [["IMG_1.JPG", "IMG_1.dng"], ["export/IMG_1.jpg"]]


def test_files_with_only_a_name_or_only_a_view_in_common_are_distinct(directory, list_groups):
    write_raw_file(directory / "IMG_1.DNG", CAT)
    write_clip(directory / "IMG_1.MOV", [ROCKET] * 10)
    write_clip(directory / "IMG_2.mp4", [CAT] * 30 + [COFFEE] * 10)  # a long clip beside its poster
    for name, photo in {"IMG_1.JPG": COFFEE, "IMG_1.jpeg": COFFEE // 2, "IMG_2.JPG": CAT}.items():
        Image.fromarray(photo).save(directory / name)
    assert len(list_groups()) == 6


def write_live_photo(image_path, clip_path):
    """The clip is cropped, as stabilisation leaves it, and drifts."""
    PHOTO.save(image_path)
    write_clip(clip_path, [np.asarray(PHOTO.resize((96, 64), box=(x, 20, x + 470, 335))) for x in range(0, 60, 4)])


@pytest.mark.parametrize(
    "names", [["IMG_1.HEIC", "IMG_1.MOV"], ["IMG_1.jpg", "IMG_1.mp4"], ["IMG_1.HEIC", "IMG_1_HEVC.MOV"]], ids=str
)
def test_a_live_photo_is_one_image(directory, list_groups, names):
    write_live_photo(*(directory / name for name in names))
    assert list_groups() == [names]


@pytest.mark.parametrize("media", ["both", "pictures", "clips"])
@pytest.mark.parametrize("reference", ["IMG_1.HEIC", "IMG_1.MOV"])
def test_neither_half_of_the_reference_is_a_result(directory, search_settings, media, reference):
    write_live_photo(directory / "IMG_1.HEIC", directory / "IMG_1.MOV")
    Image.fromarray(CAT).save(directory / "other.jpg")
    write_clip(directory / "other.mov", [ROCKET] * 3)
    hits = search(directory, "at night", directory / reference, method="image+text", media=media, **search_settings)
    assert {hit.path.stem for hit in hits} == {"other"}


def save_variants(directory):
    """Save the reference, its re-saved copies under export/, and edits of it."""
    PHOTO.save(directory / "reference.jpg", quality=95)
    for name, width, quality in [
        ("a.jpg", 531, 30),
        ("b.jpg", 120, 60),
        ("c.webp", 260, 50),
        ("d.png", 1000, 0),
        ("e.heic", 300, 50),
    ]:
        PHOTO.resize((width, round(width * 357 / 531))).save(directory / "export" / name, quality=quality)
    recoloured, annotated = np.array(PHOTO), PHOTO.copy()
    recoloured[200:240, 120:160] = recoloured[200:240, 120:160, ::-1]
    ImageDraw.Draw(annotated).text((20, 20), "Monday", "white", font_size=24)
    edits = {look: apply_look(PHOTO) for look, (apply_look, _) in sample.STYLES.items() if look != "colour"} | {
        "recoloured": Image.fromarray(recoloured),
        "annotated": annotated,
        "brighter": ImageEnhance.Brightness(PHOTO).enhance(1.1),
        "blurred": PHOTO.filter(ImageFilter.GaussianBlur(10)),
        "cropped": ImageOps.crop(PHOTO, (15, 10)),
        "mirrored": ImageOps.mirror(PHOTO),
    }
    for name, image in edits.items():
        image.save(directory / f"{name}.jpg")
    return {f"{name}.jpg" for name in edits}


@pytest.mark.parametrize("reference", ["reference.jpg", "export/b.jpg", "../outside.png"])
def test_a_resaved_reference_is_no_result_but_an_edit_of_it_is(directory, search_settings, reference):
    edits = save_variants(directory)
    PHOTO.resize((400, 269)).save(directory.parent / "outside.png")
    hits = search(directory, "at night", directory / reference, method="image+text", top=99, **search_settings)
    assert {hit.path.name for hit in hits} == edits


def test_a_search_without_a_text_lists_the_copies(directory, search_settings):
    Image.fromarray(CAT).save(directory / "a.png")
    Image.fromarray(CAT).save(directory / "b.bmp")
    Image.fromarray(CAT).save(directory / "c.jpg")
    assert {hit.path.name for hit in search(directory, image=directory / "a.png", **search_settings)} == {
        "b.bmp",
        "c.jpg",
    }


def test_a_resaved_clip_is_the_reference(directory, search_settings):
    frames = [np.roll(CAT, 4 * index, 1) for index in range(10)]
    write_clip(directory / "reference.mp4", frames)
    write_clip(directory / "copy.mkv", frames, options={"crf": "23"})
    write_clip(directory / "reversed.mp4", frames[::-1])
    hits = search(directory, "at night", video=directory / "reference.mp4", method="image+text", **search_settings)
    assert [hit.path.name for hit in hits] == ["reversed.mp4"]
