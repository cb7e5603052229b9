"""A program, run in the sandbox by pages.py, because image decoders are not for the worker itself.

`SOURCE` prints how many pages the image has. `SOURCE PAGE MAX_PIXELS MAX_SIDE TARGET` writes one
page as OCR wants it: upright, grey, on white, and of a bounded size. A verdict on the file is
printed in place of either. `--level PAGE` turns such a page so that its lines are level, and prints
by how many degrees.
"""

import sys
import warnings
from itertools import pairwise

from PIL import Image, ImageChops, ImageFilter, ImageOps, ImageStat

Image.MAX_IMAGE_PIXELS = 250_000_000  # Phones take 200 megapixels.
warnings.simplefilter("error", Image.DecompressionBombWarning)
# A TIFF that is cut short would otherwise pass as one with fewer pages.
warnings.filterwarnings("error", "(?i).*(corrupt exif data. +expecting|truncated file read)")


def _for_ocr(image: Image.Image, max_pixels: int, max_side: int) -> Image.Image:
    across, down = image.info.get("dpi", (0, 0))
    # A fax has half as many dots down the page as across it.
    stretch = float(across / down) if down and 1.5 < across / down < 2.5 else 1
    width, height = image.width, image.height * stretch
    scale = min(1, (max_pixels / (width * height)) ** 0.5, max_side / max(width, height))
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level / 256)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("L").resize((max(int(width * scale), 1), max(int(height * scale), 1)))


def _read(source: str, *page: str) -> Image.Image | int | str:
    try:
        with warnings.catch_warnings():
            with open(source, "rb") as file:
                if file.read(2) not in (b"II", b"MM"):  # A photo is none the worse for bad EXIF.
                    warnings.simplefilter("ignore", UserWarning)
            image = Image.open(source, formats=("PNG", "JPEG", "TIFF"))
            if not page:  # The further frames of a PNG or JPEG are animation or previews.
                return getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
            number, max_pixels, max_side = map(int, page)
            image.seek(number - 1)
            ImageOps.exif_transpose(image, in_place=True)
            return _for_ocr(image, max_pixels, max_side)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        return "too large"
    except Exception as error:  # Pillow's decoders raise many kinds. Only the system's have errno.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        return "damaged"


def _level(path: str) -> int:
    """Lines are level at the angle where the ink changes most from one row to the next."""
    page = Image.open(path)
    small = page.reduce(max(max(page.size) // 800, 1))
    ink = ImageChops.subtract(small.filter(ImageFilter.BoxBlur(8)), small, offset=-10)

    def contrast(degrees: int) -> float:
        turned = ink.rotate(degrees, Image.Resampling.BILINEAR, expand=True).convert("F")
        column = turned.resize((1, turned.height), Image.Resampling.BOX)
        rows = [mean * turned.width for mean in memoryview(column.tobytes()).cast("f")]
        return sum((above - below) ** 2 for above, below in pairwise(rows))

    degrees = max(sorted(range(-30, 31), key=abs), key=contrast)
    if abs(degrees) < 3:  # Tesseract copes with that much.
        return 0
    paper = ImageStat.Stat(small).median[0]
    page.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=paper).save(path)
    return degrees


if __name__ == "__main__":
    answer = _level(sys.argv[2]) if sys.argv[1] == "--level" else _read(*sys.argv[1:5])
    if isinstance(answer, Image.Image):
        answer.save(sys.argv[5])
    else:
        print(answer)
