"""The settings that say what a table's columns are."""

from typing import Annotated, Any, Literal

import pydantic

import graftrl
from graftrl_offline.formats import table_of

Names = Annotated[tuple[str, ...], graftrl.Listed]


class ColumnSettings(graftrl.Config):
    """What a table says of past decisions. It is all that evaluating a policy needs."""

    data: Annotated[Any, pydantic.BeforeValidator(table_of)]
    """A CSV, Parquet or JSON Lines file, a data frame, a dict of columns, or a list of rows."""
    action: str = "action"
    """The column of the action that was taken: any label."""
    reward: str | None = "reward"
    """The column of its reward."""
    propensity: str | None = None
    """The column of the probability with which the logging policy took it."""
    weight: str | None = None
    """The column of sampling weights: 1/p for a row that had the chance p of being in the table."""
    mask: str | None = None
    """Which actions were allowed: a column that lists them, or 0/1 columns named with * for the action's label."""
    episode: str | None = None
    """The column that names a row's episode, in a log of several steps."""
    step: str | None = None
    """The column that counts an episode's steps; none means that they are in order."""
    group: str | None = None
    """A column, such as the user, whose rows are held out together and are not taken for independent."""
    actions: Names = ()
    """Labels of actions that exist though the log may never show them."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers that are written as text; none means the one that the table plainly uses."""

    def unused(self) -> dict[str, str]:
        return {} if self.episode or self.step is None else {"step": "steps belong to an episode=COLUMN"}

    def roles(self) -> dict[str, str]:
        """The single columns that are named, by their setting."""
        names = ("action", "reward", "propensity", "weight", "episode", "step", "group")
        return {name: column for name in names if (column := getattr(self, name)) is not None}
