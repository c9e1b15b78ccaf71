"""DAgger on Acrobot: an expert labels every step, and takes ever fewer of them itself."""

import graftrl


def expert(observation):
    """Push the way that the second joint is turning, which pumps the swing up."""
    return 2 if observation[5] > 0 else 0


STAGE = {
    "steps": 16_384,
    "expert": expert,
    "teacher_forcing": "1..0@0.5",
    "storage": "replay",  # DAgger trains on all the steps so far.
    "losses": "dagger",
    "train_every": 16,
    "lr": 3e-3,
}

if __name__ == "__main__":
    with graftrl.make("pipeline", "Acrobot-v1", stages={"imitate": STAGE}, seed=0, quiet=True) as run:
        for line in run.train().history:
            print(
                f"{line['steps']:>6} steps  forcing {line['teacher_forcing']:.2f}  loss {line['imitate/main/loss']:.3f}"
            )
        print(run.evaluate())
