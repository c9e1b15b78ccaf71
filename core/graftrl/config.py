"""`Config`, in which a part declares its settings, and the types that settings share."""

import contextlib
import math
from typing import Annotated, Any, Self, get_args

import pydantic
from pydantic import BeforeValidator, Field

from graftrl import references
from graftrl.errors import GraftError, suggest
from graftrl.schedule import Schedule


class Config(pydantic.BaseModel):
    """A part's settings: typed fields with defaults, each documented by the string below it."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    def unused(self) -> dict[str, str]:
        """Settings that the other values leave without effect, each with the reason. Giving one is an error."""
        return {}

    @classmethod
    def checked(cls, settings: dict[str, Any], prefix: str = "") -> Self:
        """Validate `settings`, with one line of a `GraftError` for each mistake."""
        try:
            return cls(**settings)
        except pydantic.ValidationError as error:
            mistakes: dict[str, str] = {}
            for mistake in error.errors():
                name = ".".join(map(str, mistake["loc"]))
                reason = mistake["msg"].removeprefix("Value error, ")
                if mistake["type"] == "extra_forbidden":
                    line = f"Unknown setting '{prefix}{name}'. {suggest(name, cls.model_fields)}"
                elif mistake["type"] == "missing":
                    line = f"The setting '{prefix}{name}' is required."
                elif name:
                    line = f"Bad setting {prefix}{name}={mistake['input']!r:.200}: {reason}."
                else:
                    line = f"Bad settings: {reason}."
                mistakes.setdefault(str(mistake["loc"][:1]), line)
            raise GraftError("\n".join(mistakes.values())) from None

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_words(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """TOML has no null, so "none" stands for it; and a choice may be typed in any letter case."""
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[info.field_name or ""].annotation
        options = [*get_args(annotation), *(inner for arg in get_args(annotation) for inner in get_args(arg))]
        if value.lower() in [option for option in options if isinstance(option, str)]:
            return value.lower()
        return None if value.lower() == "none" and type(None) in get_args(annotation) else value


def _scheduled(low: float, high: float) -> BeforeValidator:
    def check(written: Any) -> Schedule:
        schedule = Schedule.parse(written)
        if not all(low <= value <= high for _, value in schedule.points):
            raise ValueError(f"must be at least {low}" if high == math.inf else f"must be from {low} to {high}")
        return schedule

    return BeforeValidator(check)


def _count(written: Any) -> Any:
    if isinstance(written, bool):
        raise ValueError("expected a whole number")
    if isinstance(written, str):
        with contextlib.suppress(ValueError):
            return float(written) if "e" in written.lower() else int(written)
    return written


def _listed(written: Any) -> Any:
    if isinstance(written, str):
        return [item.strip() for item in written.strip("[]()").split(",") if item.strip()]
    return written if isinstance(written, list | tuple) else [written]


def _code(written: Any) -> Any:
    code = references.resolve(written) if isinstance(written, str) else written
    if not callable(code):
        raise ValueError("expected a function or a class, or its name as `file.py:name` or `module:name`")
    return code


Listed = BeforeValidator(_listed)
"""Lets a tuple setting be written as one item, or as `a,b`."""

Coefficient = Annotated[Any, _scheduled(-math.inf, math.inf)]
"""A number or a `Schedule`. A part's `self.config` holds its present value, as a scalar tensor."""
Rate = Annotated[Any, _scheduled(0, math.inf)]
"""A `Coefficient` that cannot be negative."""
Probability = Annotated[Any, _scheduled(0, 1)]
"""A `Coefficient` from 0 to 1."""
Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
"""A positive whole number, which may be written `1e6` or `1_000_000`."""
Sizes = Annotated[tuple[Count, ...], Listed]
"""Widths of layers, which may be written `64,64`."""
Reference = Annotated[Any, BeforeValidator(_code)]
"""A function, class or module, or its name as `file.py:name` or `module:name`."""
