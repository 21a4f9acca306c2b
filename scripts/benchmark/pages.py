"""Write pages of handwritten digits for ocr_det, into the folders calibration/ and test/.

The digits come with scikit-learn: E. Alpaydin and C. Kaynak's, of the UCI repository, CC BY 4.0.
"""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

HEIGHT, WIDTH = 160, 320
PAGES = {"calibration": 16, "test": 32}


def enlarging(before: int, after: int) -> Any:
    """The matrix that interpolates linearly along one axis."""
    return np.maximum(0, 1 - abs(np.linspace(0, before - 1, after)[:, None] - np.arange(before)))


def page(digits: Any, random: np.random.Generator) -> Any:
    """Lines of several sizes in dark ink on tinted paper, with a camera's noise, in [-1, 1]."""
    ink, top = np.zeros((HEIGHT, WIDTH)), int(random.integers(4, 24))
    while top + (size := int(random.integers(12, 28))) < HEIGHT:
        left = int(random.integers(4, WIDTH // 3))
        count = random.integers(3, (WIDTH - left) // size + 1)
        zoom = enlarging(digits.shape[1], size)
        line = np.hstack([zoom @ digit @ zoom.T for digit in random.choice(digits, count)])
        ink[top : top + size, left : left + line.shape[1]] = line
        top += int(size * random.uniform(1.5, 2.5))
    paper, pen = random.uniform(0.5, 1, (3, 1, 1)), random.uniform(-1, -0.4, (3, 1, 1))
    image = random.normal(paper + (pen - paper) * ink, random.uniform(0, 0.04))
    return image.clip(-1, 1)[None].astype(np.float32)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    halves = np.array_split(load_digits().images / 16, 2)
    for (folder, count), digits in zip(PAGES.items(), halves, strict=True):
        Path(folder).mkdir(exist_ok=True)
        for number in range(count):
            np.savez(f"{folder}/{number}.npz", x=page(digits, random))
