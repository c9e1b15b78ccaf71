import numpy as np
import pytest
import torch

import graftrl
from graftrl_pipeline import Memory, Stream
from plugins.pipeline.small import Push, on_dial


class Value(Push):
    def loss(self, batch):
        return batch["value"] + 0 * self.module.dial


class RunningSum(Push):
    def setup(self):
        self.total = Memory(torch.zeros(()))

    def loss(self, batch):
        total = self.total.read(batch) + batch["value"].mean() + 0 * self.module.dial
        self.total.write(batch, total)
        return total.expand_as(batch["weight"])


def growing():
    return ({"value": np.full(size, float(size))} for size in (1, 2, 3, 4))


def streamed(loss, steps, source=growing, gradient_steps=1, **settings):
    stage = {"steps": steps, "storage": "data", "losses": "mine"}
    storages = {"data": {"source": source, "gradient_steps": gradient_steps}}
    return on_dial({"s": stage}, storages=storages, losses={"mine": loss}, **settings)


def test_the_logged_mean_is_over_rows():
    (line,) = streamed(Value, 10, gradient_steps=4).train().history
    assert (line["steps"], line["s/main/loss"]) == (10, 3.0)


def test_memory_is_carried_and_saved_until_the_stream_restarts(tmp_path):
    streamed(RunningSum, 13, out=tmp_path).train(until=3)
    history = graftrl.load(tmp_path, trust=True, quiet=True).train().history
    assert [line["s/main/loss"] for line in history] == [1, 3, 6, 10, 1, 3]
    assert [line["s/data/passes"] for line in history] == [0, 0, 0, 0, 1, 1]


def test_a_stage_without_an_env_trains_the_normaliser():
    run = streamed(Value, 2, [{"obs": [[90.0], [110.0]], "value": [0.0, 0.0]}]).train()
    assert run.module.flat_obs({"obs": torch.tensor([[110.0]])}).item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "stream is empty"),
        (growing(), "cannot start again"),
        ({"value": [1.0]}, "list of batches"),
        ([(1, 2)], "dict of columns"),
        ([{"value": ["a"]}], "not an array of numbers"),
        ([{"value": [1.0], "other": [1.0, 2.0]}], "same rows"),
        ([{"value": []}], "at least one"),
        ([{"value": [np.nan]}], "NaN"),
        ([{"value": [1.0], "weight": [-1]}], "negative weight"),
    ],
)
def test_a_bad_stream_is_refused(source, message):
    with pytest.raises(graftrl.GraftError, match=message):
        streamed(Value, 10, source)


def test_a_source_that_does_not_repeat_itself_is_reported(notices):
    stream = Stream(source=lambda: [{"value": np.random.default_rng().random(4)}] * 2, gradient_steps=1)
    next(stream.batches())
    stream.load_state_dict(stream.state_dict())
    assert "does not repeat" in notices()[0]


def test_a_stage_whose_storage_gives_nothing_does_not_spin():
    run = on_dial({"s": {"steps": 4, "env": "none", "storage": "replay", "losses": "up"}}, losses={"up": Push})
    with pytest.raises(graftrl.GraftError, match="no batches"):
        run.train()
