"""Train a digit classifier on MNIST, and with --distill teach a smaller one from it."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mnist_data
import numpy as np
from training import CROSS_ENTROPY, add_loss_flag, make_parser, positive, save_curves, train

import mlx_losses as ml

BATCH = 128
TEMPERATURE = 2.0


class Classifier(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.features = nn.Linear(28 * 28, hidden)
        self.head = nn.Linear(hidden, 10)

    def __call__(self, images: mx.array) -> mx.array:
        return self.head(mx.maximum(self.features(images.flatten(1) / 255), 0))


def stock_kl_div(student: mx.array, teacher: mx.array) -> mx.array:
    log_q, log_p = (x - mx.logsumexp(x, -1, keepdims=True) for x in (student, teacher))
    return nn.losses.kl_div_loss(log_q, log_p, reduction="mean")


KL_DIV: dict[str, Callable[[mx.array, mx.array], mx.array]] = {
    "fused": partial(ml.kl_div, space="logits", reduction="mean"),
    "stock": stock_kl_div,
}


def batches(
    images: mx.array, targets: mx.array, epochs: int, seed: int
) -> Iterator[tuple[mx.array, mx.array]]:
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = mx.array(random.permutation(len(images)))
        for start in range(0, len(images), BATCH):
            chosen = order[start : start + BATCH]
            yield images[chosen], targets[chosen]


def main() -> None:
    parser = make_parser(__doc__, plot="mnist.png")
    add_loss_flag(parser)
    mnist_data.add_flag(parser)
    parser.add_argument("--epochs", type=positive, default=3, help="(default: 3)")
    parser.add_argument("--distill", action="store_true", help="then train a smaller student")
    arguments = parser.parse_args()
    mx.random.seed(arguments.seed)

    folder = mnist_data.folder(arguments.data)
    images, labels = map(mx.array, mnist_data.load(folder, "train"))
    test_images, test_labels = map(mx.array, mnist_data.load(folder, "t10k"))

    def fit(
        name: str, model: Classifier, loss: Callable[..., mx.array], targets: mx.array
    ) -> list[float]:
        steps = arguments.epochs * math.ceil(len(images) / BATCH)
        data = batches(images, targets, arguments.epochs, arguments.seed)
        history = train(name, model, lambda x, t: loss(model(x), t), data, steps, 1e-2)
        accuracy = mx.equal(model(test_images).argmax(-1), test_labels).mean()
        print(f"{name} test accuracy: {float(accuracy):.2%}")
        return history

    teacher = Classifier(hidden=128)
    cross_entropy = partial(CROSS_ENTROPY[arguments.loss], reduction="mean")
    curves = {"classifier: cross-entropy": fit("classifier", teacher, cross_entropy, labels)}

    if arguments.distill:

        def distillation(logits: mx.array, teacher_logits: mx.array) -> mx.array:
            kl_div = KL_DIV[arguments.loss]
            return TEMPERATURE**2 * kl_div(logits / TEMPERATURE, teacher_logits / TEMPERATURE)

        student = Classifier(hidden=32)
        curves["student: KL divergence"] = fit("student", student, distillation, teacher(images))
    save_curves(arguments.plot, curves, {})


if __name__ == "__main__":
    main()
