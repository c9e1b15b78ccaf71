"""What ends a stage early: `metric >= number`, or a function of an iteration's metrics."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

import graftrl

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def _parse(text: str) -> tuple[str, str, float]:
    found = re.fullmatch(r"([^<>=]+)([<>]=?)\s*([-+]?[\d.][\d_.eE+-]*)\s*", text)
    if found is None:
        raise ValueError("expected a comparison such as 'episode_return >= 475', or a function of the metrics")
    return found[1].strip(), found[2], float(found[3])


def _condition(written: Any) -> Any:
    if isinstance(written, str) and ":" in written:
        written = graftrl.references.resolve(written)
    if not callable(written):
        _parse(str(written))
    return written


Condition = Annotated[Any, BeforeValidator(_condition)]


def metrics_read(conditions: Sequence[Any]) -> list[str]:
    return [_parse(condition)[0] for condition in conditions if isinstance(condition, str)]


def hold(conditions: Sequence[Any], metrics: Mapping[str, Any]) -> bool:
    """Whether there are conditions and all hold. One on a metric that this iteration lacks does not."""

    def holds(condition: Any) -> bool:
        if callable(condition):
            return bool(condition(metrics))
        name, comparison, bound = _parse(condition)
        return metrics.get(name) is not None and bool(_COMPARISONS[comparison](metrics[name], bound))

    return bool(conditions) and all(map(holds, conditions))
