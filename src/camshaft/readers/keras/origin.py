"""Which Keras wrote a file. The same config can mean different things in different ones."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    version: tuple[int, ...]
    is_standalone: bool  # the Keras of several back ends, which ended with 2.3, as opposed to tf.keras and Keras 3
    is_theano: bool = False

    @classmethod
    def of(cls, version: str, backend: str = "") -> "Origin":
        numbers = tuple(int(part) for part in re.findall(r"\d{1,4}", version)[:3])
        return cls(numbers, numbers < (2, 4) and "tf" not in version, backend == "theano")

    @property
    def major(self) -> int:
        return self.version[0]
