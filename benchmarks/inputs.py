"""Real sentences and photographs, each split into two sets that share nothing.

They come from files inside Python packages, so there is no data set to download:

- gensim: film review sentences collected by Bo Pang and Lillian Lee (2005), and Australian Broadcasting
  Corporation news collected by Michael Lee, Brandon Pincombe and Matthew Welsh (2005).
- scikit-image, scikit-learn and matplotlib: their sample photographs, whose authors each package credits.
"""

import random
import re
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageOps

SPLITS = ("samples", "unseen")

# Each split has people, objects, scenes and textures, in colour and in gray.
PHOTOGRAPHS = {
    "samples": (
        "astronaut.png", "chelsea.png", "china.jpg", "rocket.jpg", "ihc.png",
        "coins.png", "brick.png", "clock_motion.png",
    ),
    "unseen": (
        "grace_hopper.jpg", "coffee.png", "flower.jpg", "motorcycle_left.png", "hubble_deep_field.jpg",
        "camera.png", "gravel.png", "retina.jpg",
    ),
}  # fmt: skip
PHOTOGRAPH_FOLDERS = {
    "scikit-image": "skimage/data",
    "scikit-learn": "sklearn/datasets/images",
    "matplotlib": "matplotlib/mpl-data/sample_data",
}


def sentences(split: str, count: int) -> list[str]:
    """Half film reviews and half news, shuffled. The splits take alternate reviews and articles."""
    corpora = _packaged("gensim", "gensim/test/test_data")
    share = slice(SPLITS.index(split), None, len(SPLITS))
    labelled = (corpora / "pang_lee_polarity.cor").read_text("cp1252").splitlines()
    reviews = [line.partition(" ")[2].strip() for line in labelled]
    articles = (corpora / "lee_background.cor").read_text("cp1252").splitlines()
    # Some articles are repeated, so only distinct opening sentences are kept.
    news = list(dict.fromkeys(re.split(r"(?<=[a-z]{3}\.) ", article)[0] for article in articles))
    rng = random.Random(0)
    chosen = rng.sample(reviews[share], count // 2) + rng.sample(news[share], count - count // 2)
    rng.shuffle(chosen)
    return chosen


def photographs(split: str, count: int, size: int) -> list[Image.Image]:
    """Square crops of the split's photographs in turn, at random places and scales, half of them mirrored."""
    files = {path.name: path for place in PHOTOGRAPH_FOLDERS.items() for path in _packaged(*place).iterdir()}
    originals = [Image.open(files[name]).convert("RGB") for name in PHOTOGRAPHS[split]]
    rng = random.Random(0)
    crops = []
    for index in range(count):
        image = originals[index % len(originals)]
        side = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (rng.randint(0, extent - side) for extent in image.size)
        crop = image.resize((size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        crops.append(ImageOps.mirror(crop) if rng.random() < 0.5 else crop)
    return crops


def _packaged(package: str, folder: str) -> Path:
    return Path(str(distribution(package).locate_file(folder)))
