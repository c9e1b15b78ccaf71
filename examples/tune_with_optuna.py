"""Tune PPO with Optuna, and drop the trials that fall behind. It needs `pip install optuna`.

Rates and coefficients are inputs of the compiled update, so all trials share what the first one compiles.
"""

import optuna

import graftrl


def objective(trial, **settings):
    def report(algo, metrics):
        if metrics["episode_return"] is not None:
            trial.report(metrics["episode_return"], metrics["steps"])
            if trial.should_prune():
                raise optuna.TrialPruned

    suggested = {
        "lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        "clip": trial.suggest_float("clip", 0.05, 0.4),
        "entropy": trial.suggest_float("entropy", 1e-4, 1e-1, log=True),
        "gae_lambda": trial.suggest_float("gae_lambda", 0.8, 1),
        "gamma": trial.suggest_float("gamma", 0.95, 0.999),
    }
    with graftrl.make("ppo", "CartPole-v1", callbacks=[report], quiet=True, **suggested, **settings) as algo:
        return algo.train().evaluate(episodes=10).mean


def tune(trials=20, steps=20_000):
    # `auto` would not compile for one trial this short, since it cannot know of the others.
    settings = {"steps": steps, "accelerate": "on", "seed": 0}
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=steps // 4)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(lambda trial: objective(trial, **settings), n_trials=trials)
    return study


if __name__ == "__main__":
    study = tune()
    print(f"Mean return {study.best_value:.1f} with {study.best_params}")
