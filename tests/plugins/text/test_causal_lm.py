import json
import math
import shutil

import pytest
import torch
import transformers

from graftrl import GraftError
from graftrl_text import CausalLM, decoding, packing
from graftrl_text.episodes import Episode, as_rollout
from graftrl_text.generation import Reply

PROMPTS = [[3, 9, 10, 5], [3, 9, 11, 12, 13, 14, 9, 5], [4]]
FULL_ATTENTION = {"mistral": {"sliding_window": None}}
GROWING_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def sampled_batch(module, prompts=PROMPTS, group_size=4):
    torch.manual_seed(0)
    episodes = [Episode([], prompt) for prompt in prompts for _ in range(group_size)]
    for episode, reply in zip(episodes, module.generate([episode.prompt for episode in episodes]), strict=True):
        episode.extend(reply.tokens, reply.log_probs)
    return {name: column.flatten(0, 1) for name, column in as_rollout(episodes, group_size, module.device).items()}


def one_at_a_time(model, batch):
    """Plain passes, with no padding, no mask and no cache."""
    log_prob = torch.zeros(batch["action"].shape)
    for row, sampled in enumerate(batch["sampled"]):
        prompt, reply = batch["obs"][row, : batch["obs_length"][row]], batch["action"][row, sampled]
        logits = model(torch.cat([prompt, reply])[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        log_prob[row, sampled] = logits.log_softmax(-1).gather(1, reply[:, None])[:, 0]
    return log_prob


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [
        *((kind, FULL_ATTENTION.get(kind, {}), True) for kind in sorted(packing.TREE_MODELS)),
        ("llama", {"attn_implementation": "eager"}, True),
        ("gpt2", {"attn_implementation": "eager", "max_position_embeddings": 16}, True),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, True),
        ("mistral", {"sliding_window": 3}, False),
        ("llama", GROWING_ROPE, False),
        ("bloom", {"head_dim": ...}, False),
    ],
)
def test_sampling_and_scoring_agree_with_plain_passes(tiny, kind, changes, shares, monkeypatch):
    monkeypatch.setattr(decoding, "SPARE_TOKENS", 2)  # So that the cache runs out of room, and grows.
    module = CausalLM(**tiny(kind, **changes), max_reply_tokens=8)
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data = torch.linspace(-0.1, 0.1, len(parameter))  # They begin at 0, which would hide them.
    assert module.shares_prompts is shares
    batch = sampled_batch(module)
    assert len(batch["sampled"].sum(1).unique()) > 1  # Some replies have left the batch early.
    ours, plain = module(batch)["log_prob"], one_at_a_time(module.model, batch)
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=0)
    torch.testing.assert_close(batch["log_prob"], plain, atol=1e-5, rtol=0)
    weight = torch.randn(ours.shape)
    gradients = [torch.autograd.grad((each * weight).mean(), list(module.parameters())) for each in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("share", [True, False])
def test_sampling_does_not_depend_on_its_batches(tiny, share):
    contexts = [prompt for prompt in PROMPTS for _ in range(2)]
    sizes = {"micro_batch_tokens": 3, "generation_batch_size": 5, "share_prompts": share}
    whole, split = (
        CausalLM(**tiny("gpt2"), max_reply_tokens=6, **each).generate(contexts, True) for each in ({}, sizes)
    )
    for one, other in zip(whole, split, strict=True):
        assert (one.tokens, one.log_probs) == (other.tokens, pytest.approx(other.log_probs, abs=1e-5))


def test_a_shared_beginning_is_computed_once_and_logits_only_for_replies(tiny):
    module = CausalLM(**tiny())
    seen = []
    for layer in (module.model.get_input_embeddings(), module.model.lm_head):
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2].numel()))
    action = torch.tensor([[9, 10, 11], [9, 12, 13], [14, 15, 16]])
    rows = {"obs": torch.tensor([[3, 4, 5, 6]] * 3), "obs_length": torch.tensor([4] * 3), "action": action}
    module(rows | {"sampled": action > 0})
    assert seen == [4 + 5, 1 + 5]


@pytest.mark.parametrize("as_trees", [True, False])
def test_runs_keep_to_the_token_budget(as_trees):
    sequences = [[1, 2, 3], [1, 2, 4], [1, 2, 5], [6] * 9, [7], [8]]
    found = [(run.start, run.stop) for run in packing.runs(sequences, 6, as_trees)]
    assert found == [*([(0, 3)] if as_trees else [(0, 2), (2, 3)]), (3, 4), (4, 6)]


def test_a_tree_that_is_large_enough_ends_where_little_is_shared():
    groups = [[0, *[prompt] * 8, reply] for prompt in (1, 2, 3) for reply in (4, 5, 6)]
    assert [(run.start, run.stop) for run in packing.runs(groups, 100, True, enough=8)] == [(0, 3), (3, 6), (6, 9)]
    assert [(run.start, run.stop) for run in packing.runs(groups, 100, True, enough=13)] == [(0, 6), (6, 9)]


def with_logits(module, logits):
    module.model.lm_head.register_forward_hook(lambda _, inputs, output: output * 0 + torch.tensor(logits))
    return module


def test_the_temperature_is_in_sampling_and_in_scoring(tiny):
    module = with_logits(CausalLM(**tiny(vocab_size=2), temperature=0.5, max_reply_tokens=1), [0, math.log(3)])
    batch = sampled_batch(module, [[1]], 2000)
    second = batch["action"] == 1
    assert second.float().mean() == pytest.approx(0.9, abs=0.03)
    for log_prob in (batch["log_prob"], module(batch)["log_prob"]):
        assert log_prob[second].unique().tolist() == pytest.approx([-0.105], abs=1e-3)


def test_the_sampler_has_no_filter(tiny):
    parts = tiny(vocab_size=80)
    parts["model"].generation_config.update(do_sample=True, top_k=5, top_p=0.5)
    module = with_logits(CausalLM(**parts, max_reply_tokens=1), torch.linspace(0, 1, 80).tolist())
    assert len(sampled_batch(module, [[1]], 2000)["action"].unique()) == 80


def test_every_stop_token_ends_a_reply_and_is_trained_on(tiny):
    parts = tiny()
    parts["model"].generation_config.eos_token_id = [1]
    module = CausalLM(**parts, max_reply_tokens=100)
    batch = sampled_batch(module, [[3]], 40)
    replies = [action[sampled].tolist() for action, sampled in zip(batch["action"], batch["sampled"], strict=True)]
    assert {reply[-1] for reply in replies} == {0, 1}
    assert not any({0, 1} & set(reply[:-1]) for reply in replies)
    assert torch.equal(module(batch)["log_prob"] < 0, batch["sampled"])


def test_the_turn_is_closed_once_however_the_reply_ended(tiny):
    chat = CausalLM(**tiny()).chat
    message = [{"role": "user", "content": "1"}]
    between = [chat.between(Reply([9, last], finished=last < 2), message) for last in (0, 1, 9)]
    closed = "<end><user>1<end><assistant>"
    assert [chat.tokenizer.decode(tokens) for tokens in between] == [closed.removeprefix("<end>"), closed, closed]


def test_a_tokenizer_without_a_chat_template_gets_plain_lines(tiny):
    parts = tiny()
    parts["tokenizer"].chat_template = None
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    assert CausalLM(**parts).chat.render(messages) == "user\nassistant<end>\nuser\n"


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_bfloat16_keeps_trained_weights_in_float32(model_folder, lora):
    module = CausalLM(model=model_folder, precision="bfloat16", max_reply_tokens=6, **lora)
    batch = sampled_batch(module)
    assert {parameter.dtype for parameter in module.trained().values()} == {torch.float32}
    torch.testing.assert_close(module(batch)["log_prob"], batch["log_prob"], atol=0.05, rtol=0)
    exact = CausalLM(model=model_folder)(batch)["log_prob"]
    assert 1e-4 < (exact - batch["log_prob"]).abs().max() < 0.1


def edited(folder, file, **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def test_code_and_pickles_that_come_with_a_model_are_not_loaded(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    assert (
        CausalLM(model=edited(folder, "config.json", attn_implementation="eager")).model.config._attn_implementation
        == "sdpa"
    )

    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(GraftError, match="custom code"):
        CausalLM(model=edited(folder, "config.json", **own))
    assert not (tmp_path / "ran").exists()

    shutil.copy(model_folder / "config.json", folder)
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(GraftError, match="safetensors"):
        CausalLM(model=folder)

    adapter = CausalLM(model=model_folder, lora_rank=2).save_pretrained(tmp_path / "adapter")
    with pytest.raises(GraftError, match="plain LoRA"):
        CausalLM(model=edited(adapter, "adapter_config.json", megatron_config={"a": 1}, megatron_core="this"))
