"""The built-in task of the GRPO example: add two digits, and say nothing else."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    first: int
    second: int

    @property
    def prompt(self) -> str:
        return f"What is {self.first} + {self.second}? Give only the number."

    @property
    def answer(self) -> int:
        return self.first + self.second

    def reward(self, reply: str) -> float:
        """Gives 1 for the bare sum, and a half for any other reply whose last number is the sum."""
        if reply.strip() == str(self.answer):
            return 1.0
        return 0.5 if re.findall(r"\d+", reply)[-1:] == [str(self.answer)] else 0.0


QUESTIONS = [Question(first, second) for first in range(10) for second in range(10)]
