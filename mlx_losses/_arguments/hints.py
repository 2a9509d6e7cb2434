"""What a caller may say about a loss that runs in chunks."""

from dataclasses import astuple, dataclass

from .call import Call


@dataclass(frozen=True)
class Hints:
    """The arguments of `lazy` with these names."""

    chunk_size: int | None = None
    max_counted: int | None = None

    @staticmethod
    def read(call: Call, chunk_size: object, max_counted: object = None) -> "Hints":
        def tokens(name: str, given: object, least: int) -> int | None:
            if given is None:
                return None
            if (value := call.integer(name, given)) < least:
                raise call.error(f"{name} must be at least {least}, or None, not {given}.")
            return value

        return Hints(tokens("chunk_size", chunk_size, 1), tokens("max_counted", max_counted, 0))

    @staticmethod
    def smallest(each: "list[Hints]") -> "Hints":
        """Returns the smallest value of each hint, for a loss on several lazy logits."""
        columns = zip(*map(astuple, each), strict=True)
        return Hints(*(min((n for n in given if n is not None), default=None) for given in columns))
