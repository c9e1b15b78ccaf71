from pathlib import Path
from typing import Annotated

import typer

import graftrl
from graftrl import cli

graftrl_api = 1


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"grpo": "graftrl_text:GRPO"},
        "collector": {"text": "graftrl_text:TextCollector"},
        "module": {"causal-lm": "graftrl_text:CausalLM"},
        "learner": {"grpo": "graftrl_text:GRPOLearner"},
        "buffer": {"group-replay": "graftrl_text:GroupReplay"},
        "policy": {"text": "graftrl_text:TextPolicy"},
    }


@graftrl.hookimpl
def graftrl_commands(app: typer.Typer) -> None:
    app.command(context_settings=cli.TAKES_SETTINGS)(save_pretrained)


def save_pretrained(
    context: typer.Context,
    run: cli.Run,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    checkpoint: cli.Which = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into the whole model.")] = False,
    trust: cli.Trust = False,
) -> None:
    """Write a run's language model in Hugging Face's format."""
    policy = graftrl.load_policy(run, checkpoint, trust=trust, **cli.settings_of(context.args))
    if not hasattr(policy, "save_pretrained"):
        raise graftrl.GraftError(f"The run in {run} has no language model.")
    cli.echo(f"Wrote {policy.save_pretrained(out, merge=merge)}")
