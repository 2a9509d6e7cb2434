"""Learn to read strings of MNIST digits, with CTC or a transducer, and plot an alignment."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mnist_data
import numpy as np
from matplotlib.figure import Figure
from training import make_parser, positive, train

import mlx_losses as ml

BATCH, MOST_DIGITS, WIDTH = 16, 5, 96
BLANK = 10
# A frame starts every STRIDE columns, and sees a digit's width of them.
SIDE, STRIDE = 28, 7
COLUMNS = MOST_DIGITS * (SIDE + STRIDE)


def strings(
    images: mnist_data.Bytes, labels: mnist_data.Bytes, seed: int
) -> Iterator[tuple[mx.array, ...]]:
    """Yields batches of pictures, their digits padded with -1, and their numbers of frames."""
    random = np.random.default_rng(seed)
    while True:
        pictures = np.zeros((BATCH, SIDE, COLUMNS), np.float32)
        digits, frames = np.full((BATCH, MOST_DIGITS), -1), np.zeros(BATCH, np.int32)
        for row in range(BATCH):
            end, length = 0, random.integers(1, MOST_DIGITS + 1)
            for place, chosen in enumerate(random.integers(0, len(images), length)):
                start = end + int(random.integers(0, STRIDE))
                pictures[row, :, start : (end := start + SIDE)] = images[chosen] / 255
                digits[row, place] = labels[chosen]
            frames[row] = end // STRIDE
        yield mx.array(pictures), mx.array(digits), mx.array(frames)


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Linear(SIDE * SIDE, WIDTH)
        self.encoder, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, BLANK + 1)
        self.predictor = nn.Embedding(BLANK + 1, WIDTH)  # A transducer's. It sees the last digit.

    def encode(self, pictures: mx.array) -> mx.array:
        padded = mx.pad(pictures, [(0, 0), (0, 0), (0, SIDE)])
        columns = STRIDE * mx.arange(COLUMNS // STRIDE)[:, None] + mx.arange(SIDE)
        windows = padded.swapaxes(1, 2)[:, columns].flatten(2)
        return self.encoder(mx.maximum(self.window(windows), 0))

    def joint(self, frames: mx.array, last_digits: mx.array | None = None) -> mx.array:
        if last_digits is not None:
            frames = frames[:, :, None] + self.predictor(last_digits)[:, None]
        return self.head(mx.maximum(frames, 0))

    def ctc(self, pictures: mx.array, digits: mx.array, frames: mx.array) -> mx.array:
        logits = self.joint(self.encode(pictures))
        return ml.ctc_loss(logits, digits, frames, blank=BLANK, reduction="mean")

    def rnnt(self, pictures: mx.array, digits: mx.array, frames: mx.array) -> mx.array:
        last_digits = mx.pad(mx.maximum(digits, 0), [(0, 0), (1, 0)], constant_values=BLANK)
        logits = ml.lazy(self.joint(self.encode(pictures), last_digits))
        return ml.rnnt_loss(logits, digits, frames, blank=BLANK, reduction="mean")


def read(model: Reader, loss: str, picture: mx.array, frames: int) -> list[tuple[int, int]]:
    """Decodes greedily, and returns each digit with its frame."""
    encoded = model.encode(picture[None])[:, :frames]
    if loss == "ctc":
        best = np.array(model.joint(encoded)[0].argmax(-1))
        runs = groupby(enumerate(best), lambda pair: pair[1])
        return [(int(digit), next(run)[0]) for digit, run in runs if digit != BLANK]
    choices = np.array(model.joint(encoded, mx.arange(BLANK + 1)[None])[0].argmax(-1))
    found, last = [], BLANK
    for frame, by_last in enumerate(choices):
        if by_last[last] != BLANK:
            found.append((last := int(by_last[last]), frame))
    return found


def save_alignment(
    path: Path, picture: mx.array, marks: list[tuple[int, int]], history: list[float]
) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    above, below = figure.subplots(2)
    above.imshow(np.array(picture), cmap="gray_r")
    for digit, frame in marks:
        middle = STRIDE * frame + SIDE // 2
        above.axvline(middle, color="C1", alpha=0.5)
        above.text(middle, -2, str(digit), color="C1", ha="center")
    above.set_axis_off()
    below.plot(history, linewidth=0.7)
    below.set(xlabel="step", ylabel="loss (nats)", yscale="log")
    figure.savefig(path, dpi=120)
    print(f"Saved an alignment and the loss curve as {path}")


def main() -> None:
    parser = make_parser(__doc__, plot="digit_strings.png")
    parser.add_argument("--loss", choices=["ctc", "rnnt"], default="ctc", help="(default: ctc)")
    mnist_data.add_flag(parser)
    parser.add_argument("--steps", type=positive, default=2000, help="(default: 2000)")
    arguments = parser.parse_args()
    mx.random.seed(arguments.seed)
    folder, model = mnist_data.folder(arguments.data), Reader()

    batches = islice(strings(*mnist_data.load(folder, "train"), arguments.seed), arguments.steps)
    history = train(
        arguments.loss, model, getattr(model, arguments.loss), batches, arguments.steps, 5e-3
    )

    right = 0
    for pictures, digits, frames in islice(strings(*mnist_data.load(folder, "t10k"), 0), 20):
        for picture, wanted, count in zip(
            pictures, np.array(digits), np.array(frames), strict=True
        ):
            marks = read(model, arguments.loss, picture, int(count))
            right += [digit for digit, _ in marks] == [digit for digit in wanted if digit >= 0]
    print(f"test strings read without an error: {right / (20 * BATCH):.1%}")

    row = int(frames.argmax())
    marks = read(model, arguments.loss, pictures[row], int(frames[row]))
    if arguments.loss == "ctc":  # Where the true digits lie, even if the model would misread them.
        path, _ = ml.forced_align(model.joint(model.encode(pictures)), digits, frames, blank=BLANK)
        marks = [(int(d), frame) for frame, d in enumerate(np.array(path[row])) if 0 <= d < BLANK]
    save_alignment(arguments.plot, pictures[row, :, : STRIDE * int(frames[row])], marks, history)


if __name__ == "__main__":
    main()
