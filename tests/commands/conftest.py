import mlx.core as mx
import pytest

from support import tiny_models

DATED = "{{ strftime_now('%d') | int + 30 }} " + tiny_models.TEMPLATE
WIDE = {"vocab_size": 1100}  # mlx-lm stores a teacher's best 1,024 classes.


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    mx.random.seed(0)
    folder, save = tmp_path_factory.mktemp("models"), tiny_models.save
    save(folder / "student", "llama")
    save(folder / "teacher", "qwen3")
    save(folder / "capped", "gemma2")
    save(folder / "padded", "llama", vocab_size=128)
    save(folder / "narrow", "llama", vocab_size=64)
    save(folder / "stranger", "llama", words=range(95, -1, -1), bits=4)
    save(folder / "dated", "llama", template=DATED)
    save(folder / "shares", "gemma3n")
    model = tiny_models.build("qwen2", **WIDE)
    model.lm_head.weight *= 8  # For a loss that stands clear of rounding.
    for name, bits in [("full", None), ("2-bit", 2), ("8-bit", 8)]:
        save(folder / name, "qwen2", model=model, bits=bits, **WIDE)
    save(folder / "retrained", "qwen2", **WIDE)
    model.set_dtype(mx.bfloat16)
    save(folder / "bfloat16", "qwen2", model=model, **WIDE)
    model.set_dtype(mx.float16)
    save(folder / "float16", "qwen2", model=model, **WIDE)
    return folder


@pytest.fixture
def here(models, tmp_path):
    """A working folder with a link to each model."""
    for model in models.iterdir():
        (tmp_path / model.name).symlink_to(model)
    return tmp_path
