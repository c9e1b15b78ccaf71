"""`SingleStepEnv`: a question, one reply, and its reward."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from graftrl import GraftError
from graftrl_text import extractors, naming, rewards, verifiers
from graftrl_text.calls import Caller, Failure
from graftrl_text.dataset import Dataset, Order, Problem
from graftrl_text.messages import Observation, StepResult

F = TypeVar("F", bound=Callable[..., Any])


def batched(function: F) -> F:
    """Marks a reward function that takes `(replies, rows)`, and returns a reward for each."""
    function.batched = True  # type: ignore[attr-defined]
    return function


class SingleStepEnv:
    """The reward is the verifier's 1 or 0, plus what `reward_fn(reply, row)` gives.

    With a `reward_fn`, or a subclass's `reward` method, there is a verifier only if it or an extractor is asked for.
    `data` is a `Dataset`, or what makes one with the further `options`.
    """

    def __init__(
        self,
        data: Any,
        *,
        extractor: Any = None,
        verifier: Any = None,
        reward_fn: Any = None,
        timeout: float | None = None,
        workers: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if (timeout is not None and not timeout > 0) or (workers is not None and workers < 1):
            raise GraftError(f"timeout and workers must be positive, but are {timeout} and {workers}.")
        if type(self).reward is not SingleStepEnv.reward:
            if reward_fn is not None:
                raise GraftError(f"{type(self).__name__} has a `reward` method, so it takes no reward_fn.")
            reward_fn = self.reward
        self._reward = None if reward_fn is None else Caller(naming.function(reward_fn, {}), timeout, workers)
        self._extract = Caller(extractors.parse("auto" if extractor is None else extractor))
        self._verify = None
        if reward_fn is None or verifier is not None or extractor is not None:
            verifier = verifiers.parse("auto" if verifier is None else verifier)
            self._verify = Caller(verifier, timeout or getattr(verifier, "timeout", None), workers)
        if isinstance(data, Dataset) and options:
            raise GraftError(f"The Dataset is made already, so {next(iter(options))!r} would have no effect.")
        self.dataset = data if isinstance(data, Dataset) else Dataset(data, needs_answer=self.verifies, **options)
        self._order = Order(len(self.dataset), seed)
        self._asked: list[Problem] = []
        self._waiting: set[int] = set()

    @property
    def verifies(self) -> bool:
        """Whether replies are checked against gold answers."""
        return self._verify is not None

    def reward(self, reply: str, row: dict[str, Any]) -> Any:
        """Override this, in place of giving a `reward_fn`."""

    def reset(self, batch_size: int = 1, seed: int | None = None) -> list[Observation]:
        """The next questions. No row comes up again before all have."""
        if batch_size < 1:
            raise GraftError(f"batch_size must be at least 1, not {batch_size}.")
        if seed is not None:
            self._order = Order(len(self.dataset), seed)
        self._asked = [self.dataset[index] for index in self._order.take(batch_size)]
        self._waiting = set(range(batch_size))
        return [Observation(copy.deepcopy(problem.messages)) for problem in self._asked]

    def step(self, replies: str | Sequence[str] | Mapping[int, str]) -> list[StepResult]:
        """A result for each reply: to all the questions still waiting, or to some as `{index: reply}`."""
        if not self._waiting:
            raise GraftError("No question is waiting for a reply. Call `reset` first.")
        if not isinstance(replies, Mapping):
            replies = [replies] if isinstance(replies, str) else list(replies)
            if len(replies) != len(self._waiting):
                raise GraftError(f"There are {len(replies)} replies to {len(self._waiting)} questions.")
            replies = dict(zip(sorted(self._waiting), replies, strict=True))
        for index in replies.keys() - self._waiting:
            reason = "has been answered" if index in range(len(self._asked)) else "was not asked"
            raise GraftError(f"Question {index!r} {reason}.")
        results = self.score(list(replies.values()), [self._asked[index] for index in replies])
        self._waiting -= replies.keys()
        return results

    def score(self, replies: Sequence[str], problems: Sequence[Problem]) -> list[StepResult]:
        """The results of replies to any problems. It changes nothing."""
        for reply in replies:
            if not isinstance(reply, str):
                raise GraftError(f"A reply must be text, not {reply!r:.80}.")
        answers = self._extract([(reply,) for reply in replies]) if self.verifies else [None] * len(replies)
        verdicts = self._verdicts(answers, problems)
        given = self._rewards(replies, problems)
        return list(map(_result, problems, answers, verdicts, given))

    def _verdicts(self, answers: Sequence[Any], problems: Sequence[Problem]) -> list[Any]:
        if self._verify is None:
            return [None] * len(problems)
        for problem in problems:
            if problem.answer is None:
                raise GraftError(f"There is no gold answer in {problem.where}, which the verifier needs.")
        pairs = [(answer, problem.answer) for answer, problem in zip(answers, problems, strict=True)]
        judged = iter(_judge(self._verify, [pair for pair in pairs if not isinstance(pair[0], Failure | None)]))
        verdicts = [(answer or False) if isinstance(answer, Failure | None) else next(judged) for answer in answers]
        return list(map(_verdict, verdicts))

    def _rewards(self, replies: Sequence[str], problems: Sequence[Problem]) -> list[Any]:
        if self._reward is None or not problems:
            return [None] * len(problems)
        rows = [copy.deepcopy(problem.row) for problem in problems]
        if not getattr(self._reward.function, "batched", False):
            return self._reward(list(zip(replies, rows, strict=True)))
        (given,) = self._reward([(list(replies), rows)])
        if isinstance(given, Failure):
            return [given] * len(rows)
        if isinstance(given, Mapping | str) or not hasattr(given, "__len__") or len(given) != len(rows):
            raise GraftError(f"A batched reward function must return a list of {len(rows)}, not {given!r:.80}.")
        return list(given)

    def close(self) -> None:
        """Free any workers."""
        for caller in filter(None, (self._extract, self._verify, self._reward)):
            caller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _judge(verify: Caller, pairs: list[tuple[Any, ...]]) -> list[Any]:
    if not isinstance(verifier := verify.function, verifiers.Bundled):
        return verify(pairs)
    pairs = [(str(answer), gold) for answer, gold in pairs]
    distinct = list(dict.fromkeys(pairs))
    verdicts = dict(zip(distinct, Caller(verifier.shortcut or verifier)(distinct), strict=True))
    slow = [pair for pair in distinct if verdicts[pair] is None]
    verdicts.update(zip(slow, verify(slow), strict=True))
    return [verdicts[pair] for pair in pairs]


def _verdict(given: Any) -> bool | Failure:
    if isinstance(given, Failure):
        return given
    if given is None or (not hasattr(given, "__len__") and given in (0, 1)):  # None is what a failed match gives.
        return bool(given)
    return Failure("error", f"A verifier must return True or False, not {given!r:.80}. For a score, use a reward_fn.")


def _result(problem: Problem, answer: Any, verdict: bool | Failure | None, given: Any) -> StepResult:
    info = {"answer": None if isinstance(answer, Failure) else answer, "gold": problem.answer, "row": problem.row}
    try:
        parts = {} if isinstance(given, Failure) else rewards.parts_of(given)
        if verdict is not None and "correct" in parts:
            raise GraftError("The reward part 'correct' is the verifier's. Give yours another name.")
    except GraftError as error:
        parts, given = {}, Failure("error", str(error))
    for failure in (verdict, given):
        if isinstance(failure, Failure):
            return StepResult(None, info | failure.info())
    if isinstance(verdict, bool):
        parts = {"correct": float(verdict)} | parts
        status = "success" if verdict else "failure"
    else:
        status = "scored" if parts else "unscored"
    return StepResult(rewards.total(parts), info | {"status": status, "rewards": parts})
