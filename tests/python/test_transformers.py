"""Greedy tokens from a restored cache are those of an uncached run."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
import transformers

import kvside
from kvside import identity
from kvside.transformers import PromptCache

# Large random weights make each token depend on all of the context.
TINY = dict(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2, initializer_range=0.3)
HEADS = dict(num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, pad_token_id=None)
PROMPT = torch.randint(256, (1, 80), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def make(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **TINY | HEADS | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, prompt, past=None):
    return model.generate(prompt, past_key_values=past, max_new_tokens=20, do_sample=False)


def filled(client, model, **options):
    prompts = PromptCache(client, model, chunk_tokens=16, **options)
    past = prompts.restore(PROMPT)
    assert past.get_seq_length() == 0
    output = generate(model, PROMPT, past)
    assert prompts.save(output, past) == 96
    assert prompts.save(output, past) == 0
    return prompts, output


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "opt"])
def test_greedy_tokens_equal_those_of_an_uncached_run(sidecar, client, kind):
    settings = {"sliding_window": 24} if kind == "mistral" else {}
    _, output = filled(client, make(kind, **settings))
    model, computed = make(kind, **settings), []
    branch = torch.cat([PROMPT[:, :40], PROMPT.flip(1)], dim=1)
    with sidecar.connect() as later:
        prompts = PromptCache(later, model, chunk_tokens=16)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[1]))
        for prompt, hits in (PROMPT, 64), (output, 96), (branch, 32), (PROMPT[:, :1], 0):
            expected = generate(model, prompt)
            computed.clear()
            assert generate(model, prompt, prompts.restore(prompt)).tolist() == expected.tolist()
            assert computed[0] == prompt.shape[1] - hits

        wrong = prompts.restore(PROMPT)
        wrong.layers[1].values[:, 0] = 0
        assert generate(model, PROMPT, wrong).tolist() != output.tolist()


def test_the_restored_states_are_the_computed_ones_in_bfloat16(client):
    model = make().bfloat16()
    prompts, past = PromptCache(client, model, chunk_tokens=16), model(PROMPT).past_key_values
    assert prompts.save(PROMPT[0].tolist(), past) == 80
    for ours, theirs in zip(prompts.restore([*PROMPT[0], 0]).layers, past.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)


def test_other_weights_settings_types_and_salts_miss(client):
    prompts, _ = filled(client, make())
    assert prompts.restore(PROMPT, salt="tenant").get_seq_length() == 0
    for other in make(seed=1), make(rms_norm_eps=0.1), make().half():
        filled(client, other)
    filled(client, make(), weights_id="step 1")
    filled(client, make(), weights_id="step 2")


@pytest.mark.parametrize(
    ("switch", "value"), [("disable_adapters", True), ("scaling", {"tuned": 0.5}), ("active_adapters", ["other"])]
)
def test_an_adapter_that_is_disabled_rescaled_or_switched_misses(client, switch, value):
    model = make()
    layer = vars(model.model.layers[1].self_attn.k_proj)
    as_in_peft = {"disable_adapters": False, "active_adapters": ["tuned"], "scaling": {"tuned": 2.0}}
    layer.update(as_in_peft)
    prompts, _ = filled(client, model)
    layer[switch] = value
    assert prompts.restore(PROMPT).get_seq_length() == 0
    filled(client, model)
    layer.update(as_in_peft)
    assert prompts.restore(PROMPT).get_seq_length() == 64


def test_an_adapter_that_one_call_picks_keeps_its_cache_out(client):
    def pick(*_, adapter_names):
        pass

    model = make()
    layer = model.model.layers[1].self_attn.k_proj
    layer.disable_adapters = False
    prompts = PromptCache(client, model, chunk_tokens=16)
    with layer.register_forward_pre_hook(partial(pick, adapter_names=["other"])):  # As PEFT does.
        past = model(PROMPT).past_key_values
    assert [prompts.save(PROMPT, each) for each in (past, model(PROMPT).past_key_values)] == [0, 80]


def step_an_optimizer(model, seed):
    model(PROMPT.roll(seed), labels=PROMPT).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()


def load_a_state_dict(model, seed):
    model.load_state_dict(make(seed=seed).state_dict())


def write_through_data(model, seed):
    model.model.layers[0].mlp.up_proj.weight.data.normal_(generator=torch.Generator().manual_seed(seed))


UPDATES = [step_an_optimizer, load_a_state_dict, write_through_data]


def answer(prompts, model, prompt=PROMPT):
    """Checks the tokens against an uncached run's, and gives the length of the hit."""
    past = prompts.restore(prompt)
    hit, output = past.get_seq_length(), generate(model, prompt, past)
    assert output.tolist() == generate(model, prompt).tolist()
    prompts.save(output, past)
    return hit


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_in_place_misses_and_models_that_took_it_share_again(client, update):
    model, twin = make(), make()
    prompts, twins = filled(client, model)[0], PromptCache(client, twin, chunk_tokens=16)
    update(model, 1)
    assert [answer(prompts, model), answer(prompts, model), answer(twins, twin)] == [0, 64, 64]
    update(twin, 1)
    assert answer(twins, twin) == 64


@pytest.mark.parametrize("update", UPDATES)
def test_a_cache_that_other_weights_had_a_part_in_is_not_stored(client, update):
    unseen = (model := make())(PROMPT).past_key_values
    prompts, weights = PromptCache(client, model, chunk_tokens=16), copy.deepcopy(model.state_dict())
    prompts.save(PROMPT[:, :32], model(PROMPT[:, :32]).past_key_values)
    computed, restored = model(PROMPT).past_key_values, prompts.restore(PROMPT)
    update(model, 1)
    model(PROMPT[:, 32:], past_key_values=restored)
    assert [prompts.save(PROMPT, each) for each in (unseen, computed, restored)] == [0, 0, 0]

    meanwhile = model(PROMPT).past_key_values
    for name, tensor in model.state_dict().items():
        tensor.data.copy_(weights[name])
    assert [prompts.save(PROMPT, each) for each in (unseen, restored, meanwhile, computed)] == [0, 0, 0, 48]


def test_weights_that_change_for_one_step_of_decoding_keep_a_cache_out(client):
    model = make()
    prompts, weight = PromptCache(client, model, chunk_tokens=16), model.model.layers[0].mlp.up_proj.weight
    with torch.no_grad():
        past = model(PROMPT[:, :-1]).past_key_values
        weight.neg_()
        model(PROMPT[:, -1:], past_key_values=past)
        weight.neg_()
    assert prompts.save(PROMPT, past) == 0


def test_seeded_requests_and_updates_give_the_uncached_tokens(client):
    rng, models, hits = random.Random(14), [make(), make()], 0
    caches = [PromptCache(client, each, chunk_tokens=16) for each in models]
    for _ in range(24):
        which = rng.randrange(2)
        if rng.random() < 0.4:
            rng.choice(UPDATES)(models[which], rng.randrange(2))
        hits += answer(caches[which], models[which], PROMPT[:, : rng.choice([40, 80])])
    assert hits > 200


def test_a_model_that_is_cast_copied_or_pickled_goes_on(client):
    prompts, _ = filled(client, model := make())
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert answer(PromptCache(client, other, chunk_tokens=16), other) == 64
    model.double()
    assert [answer(prompts, model), answer(prompts, model)] == [0, 64]


def test_dropout_keeps_a_cache_out_and_other_inputs_need_a_salt(client):
    model = make(attention_dropout=0.5)
    prompts = PromptCache(client, model, chunk_tokens=16)
    assert prompts.save(PROMPT, model.train()(PROMPT).past_key_values) == 0
    for salt, inputs in {
        "padded": dict(input_ids=PROMPT, attention_mask=(torch.arange(80) > 3)[None]),
        "shifted": dict(input_ids=PROMPT, position_ids=torch.arange(5, 85)[None]),
        "embedded": dict(inputs_embeds=torch.randn(1, 80, 64)),
    }.items():
        past = model.eval()(**inputs).past_key_values
        assert [prompts.save(PROMPT, past), prompts.save(PROMPT, past, salt=salt)] == [0, 80]
        restored = prompts.restore(PROMPT, salt=salt)
        assert restored.get_seq_length() == 64 and prompts.save(PROMPT, restored) == 0


def test_a_hit_ends_before_a_token_that_generate_takes_for_padding(client):
    prompts, _ = filled(client, model := make())
    model.generation_config.pad_token_id = next(each for each in PROMPT[0, 32:].tolist() if each not in PROMPT[0, :32])
    assert answer(prompts, model) == 32


def test_harmless_changes_keep_the_cache_and_the_facts_show_the_others(client, tmp_path):
    make().save_pretrained(tmp_path / "first")
    make(eos_token_id=255, use_cache=False).save_pretrained(tmp_path / "second")
    (tmp_path / "second/notes.bin").write_text("stray")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / each) for each in ("first", "second"))
    before, prompts = filled(client, first)[0].space.name, PromptCache(client, second, chunk_tokens=16)
    assert prompts.restore(PROMPT).get_seq_length() == 64 and "LlamaForCausalLM" in before
    second.config.added_later = 1
    assert prompts.restore(PROMPT).get_seq_length() == 0
    facts = (identity.published(client, each)[0] for each in (before, prompts.space.name))
    assert identity.differences(*facts) == {"model.config.added_later": (None, "1")}


def test_each_field_that_all_configurations_have_is_classified():
    counted = "architectures", "dtype", "chunk_size_feed_forward", "is_encoder_decoder"
    reviewed = [f"PreTrainedConfig.{each}" for each in (*counted, *identity.HARMLESS_IN_MODEL)]
    assert identity.unclassified([transformers.PreTrainedConfig], reviewed) == []


def test_a_full_arena_stores_nothing_and_raises_nothing(client, space):
    model = make()
    prompts = PromptCache(client, model)
    past = model(PROMPT).past_key_values
    with client.reserve(space, ["all"], [client.report()["bytes_free"]]):
        assert prompts.save(PROMPT, past) == 0
    assert prompts.save(PROMPT, past) == 64


def test_damaged_bytes_are_a_miss_and_are_stored_anew(sidecar, client):
    filled(client, make())
    with open(sidecar.dir / "arena", "r+b") as arena:
        arena.write(b"\x55" * (16 << 20))
    prompts = PromptCache(client, model := make(), chunk_tokens=16)
    past = prompts.restore(PROMPT)
    assert past.get_seq_length() == 0
    generate(model, PROMPT, past)
    assert prompts.save(PROMPT, past) == 64
    assert prompts.restore(PROMPT).get_seq_length() == 64


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "llava", "gemma3", "paligemma", "qwen2_audio"])
def test_a_model_that_takes_images_or_sound_is_refused_by_name(client, kind):
    auto = transformers.AutoModelForSeq2SeqLM if "audio" in kind else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind))
    with pytest.raises(kvside.InvalidError, match=f"{type(model).__name__} takes .* only models of text"):
        PromptCache(client, model)


def test_what_it_cannot_cache_is_refused_by_name(client):
    with pytest.raises(kvside.InvalidError, match="length of the whole sequence"):
        PromptCache(client, make(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    with pytest.raises(kvside.InvalidError, match="Lfm2ForCausalLM keeps more than keys and values"):
        PromptCache(client, make("lfm2", layer_types=["conv", "full_attention"]))
    with pytest.raises(kvside.InvalidError, match="not causal"):
        PromptCache(client, make("gemma2", head_dim=16, use_bidirectional_attention=True))
    model = make("mistral", sliding_window=24)
    prompts = PromptCache(client, model, chunk_tokens=16)
    with pytest.raises(kvside.InvalidError, match=r"not the shape \(2, 80\)"):
        prompts.restore(PROMPT.repeat(2, 1))
    with pytest.raises(kvside.InvalidError, match="all of one sequence"):
        prompts.save(PROMPT, model(PROMPT).past_key_values)  # It has dropped what left the window.
