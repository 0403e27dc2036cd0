import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import torchstein as ts
from tests.calibration import FALSE_ALARM, assert_level
from torchstein._support import limits
from torchstein._support.randomness import make_generator
from torchstein.models.language.decoding import Decoding, Laws

transformers = pytest.importorskip("transformers")

END = "<|endoftext|>"
MERGES = [("a", "b"), ("b", "a"), ("Ġ", "a"), ("c", "c"), ("ab", "c")]
PIECES = [END, "Ġ", *"abcdefghijklmn", *map("".join, MERGES)]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
OWN = {
    "GPT2": {},
    "Llama": GROUPED,
    "OPT": {"ffn_dim": 16, "word_embed_proj_dim": 8},
    "Gemma2": GROUPED | {"final_logit_softcapping": 1.0},
}


def tiny(architecture="GPT2", **options):
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=len(PIECES),
        max_position_embeddings=40,
        initializer_range=0.3,
        **SMALL | special | OWN[architecture],
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokenizer = transformers.GPT2Tokenizer({piece: k for k, piece in enumerate(PIECES)}, MERGES)
    tokenizer.pad_token, tokenizer.padding_side = END, "left"
    return ts.CausalLM(network, tokenizer, **options)


@pytest.fixture
def model(device):
    return tiny().to(device)


def generated(model, n_rows, **options):
    """Prompts of unequal lengths, their padded ids, and what transformers makes of them."""
    prompts = ["d", "efg", "hi ab"] * (n_rows // 3)
    inputs = model.tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 12, "pad_token_id": 0} | options
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return prompts, inputs, model.network.generate(**inputs, **options)


def log_chance(model, prompt, tokens):
    ids = torch.tensor([[*prompt, *tokens]], device=model.device)
    chances = model.network(ids).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return chances.gather(1, ids[0, len(prompt) :, None]).sum().item()


@pytest.mark.parametrize("architecture", OWN)
def test_likelihood_matches_the_network_on_each_sequence_alone(architecture, monkeypatch):
    model = tiny(architecture)
    prompts, rows = [[3], [4, 5, 6], [7, 8]], [[2, 9, 9, 4, 1], [5], [6, 7, 0]]
    expected = [log_chance(model, *pair) for pair in zip(prompts, rows, strict=True)]
    monkeypatch.setattr(limits, "WORKING_CELLS", 1)
    found = model.log_density(model.prompted(rows, prompts).codes)
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
    assert ts.log_likelihood(model, rows, prompts=prompts).value == pytest.approx(
        found.mean().item()
    )


@pytest.mark.parametrize("settings", [(0.7, 5, 1.0), (1.0, 50, 0.9), (1.3, 8, 0.6), (1.0, 1, 0.1)])
def test_the_law_is_that_of_generate(settings):
    logits = expected = 2 * torch.randn(200, 30, generator=torch.Generator().manual_seed(0))
    for name, value in zip(("Temperature", "TopK", "TopP"), settings, strict=True):
        expected = getattr(transformers, f"{name}LogitsWarper")(value)(None, expected)
    torch.testing.assert_close(
        Laws(logits, Decoding(*settings)).log_chances, expected.log_softmax(1)
    )


def test_every_form_of_prompts_and_padding_is_the_same_data(model):
    prompts, inputs, output = generated(model, 30)
    width = inputs["input_ids"].shape[1]
    codes = model.prompted(output, inputs).codes
    ragged = [row[: row.index(0) + 1] if 0 in row else row for row in output[:, width:].tolist()]
    assert len(set(map(len, ragged))) > 3
    for rows, given in [
        *itertools.product((output, output[:, width:], ragged), (prompts, inputs["input_ids"])),
        (output, width),
    ]:
        assert torch.equal(model.prompted(rows, given).codes, codes)
    texts = model.prompted(["d ab", "efgcc" + END], ["d", "efg"]).codes
    assert torch.equal(model.prompted([" ab", "cc"], ["d", "efg"]).codes, texts)
    assert torch.equal(
        model.encode([[0, 3, 4], [0, 5, 0]]).codes, model.encode([[3, 4], [5, 0]]).codes
    )


def test_the_network_reads_each_token_once_and_the_head_few_at_a_time(model, monkeypatch):
    read, predicted = [], []
    network = model.network
    network.get_input_embeddings().register_forward_hook(lambda _, x, y: read.append(x[0].numel()))
    network.get_output_embeddings().register_forward_hook(
        lambda _, x, y: predicted.append(y.shape[1])
    )
    monkeypatch.setattr(limits, "WORKING_CELLS", 25 * len(PIECES))
    model.log_density(model.prompted([[3] * 30] * 20, 10).codes)
    assert sum(read) <= 20 * 30
    assert (sum(predicted), max(predicted)) == (1 + 20 * 20, 100)


@pytest.mark.parametrize(("n_rows", "options"), [(1, {}), (6, {"top_k": 8, "top_p": 0.9})])
def test_generate_holds_the_level(n_rows, options):
    model = tiny(**options)
    _, inputs, output = generated(model, 150 * n_rows, **options)
    data = model.prompted(output, inputs)
    pvalues = [
        ts.gof_test(model, data.take(own), n_resamples=99, rng=k).pvalue
        for k, own in enumerate(torch.arange(len(data)).split(n_rows))
    ]
    assert_level(pvalues, slack=1.2)


def test_a_hidden_penalty_and_a_missing_cut_are_named(model):
    prompts, _, output = generated(model, 600, repetition_penalty=1.5)
    result = ts.gof_test(model, output, prompts=prompts, rng=0)
    assert result.findings[0].description.endswith("repeats, near repetition_penalty=1.5")
    (found,) = ts.gof_test(tiny(top_k=5), generated(model, 60)[2], prompts=4, rng=0).findings
    assert found.kind == "impossible"
    assert found.description.endswith("no top-k cut")


def test_a_decoder_in_bfloat16_draws_no_impossible_token():
    model, rounded = tiny(top_k=6, top_p=0.8), tiny()
    rounded.network.bfloat16()
    _, inputs, output = generated(rounded, 300, top_k=6, top_p=0.8)
    assert ts.log_likelihood(model, output, prompts=inputs).value == -torch.inf
    assert ts.gof_test(model, output, prompts=inputs, rng=0).pvalue > 0.01


@pytest.mark.parametrize("architecture", ["GPT2", "Llama"])
def test_tokens_are_recovered_from_a_text_with_their_own_chances(architecture):
    model = tiny(architecture)
    spellings = [
        tuple(map(PIECES.index, spelling.split()))
        for spelling in ("abc c", "ab cc", "ab c c", "a b cc", "a b c c")
    ]
    chances = (
        torch.tensor([log_chance(model, [5, 6], own) for own in spellings]).double().softmax(0)
    )
    codes = model.prompted(["abcc"] * 1000 + ["d"], [5, 6]).codes
    rows = model.decode(model.respelt(codes, make_generator(0, "test")))[:-1, 2:].tolist()
    seen = Counter(tuple(filter(None, row)) for row in rows)
    assert chisquare([seen[own] for own in spellings], 1000 * chances).pvalue > FALSE_ALARM


@pytest.mark.parametrize("options", [{}, {"top_k": 8}])
def test_strings_that_tokenise_otherwise_are_no_wrong_sampler(options):
    model = tiny(**options)
    prompts, _, output = generated(model, 600, **options)
    texts = model.tokenizer.batch_decode(output[:, 4:], skip_special_tokens=True)
    again = model.tokenizer(texts)["input_ids"]
    assert ts.gof_test(model, again, prompts=prompts, rng=0).pvalue == 0.001
    assert ts.gof_test(model, texts, prompts=prompts, rng=0).pvalue > 0.01
    cold = ts.CausalLM(model.network, model.tokenizer, 0.8, **options)
    found = ts.gof_test(cold, texts[:300], prompts=prompts[:300], rng=0).findings[0]
    assert "a temperature near" in found.description


def test_samples_follow_the_model_in_batches_of_any_width():
    model = tiny(temperature=0.8, top_p=0.9, max_new_tokens=10)
    rows = ts.sample(model, 300, rng=0)
    assert rows.shape == (300, 11)
    monitor = ts.Monitor(model, rng=0)
    for width, batch in enumerate(rows.split(100), 9):
        monitor.update(batch[:, :width])
    assert monitor.compute().pvalue > 0.01
    ts.assert_follows(model, rows, rng=0)
    with pytest.raises(AssertionError, match="a temperature near"):
        ts.assert_follows(tiny(), rows, rng=0)


def test_a_folder_loads_with_its_settings(model, tmp_path):
    model.network.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    loaded = ts.CausalLM.from_pretrained(tmp_path, temperature=0.5)
    expected = ts.log_likelihood(tiny(temperature=0.5), "abc d").value
    assert (
        ts.log_likelihood(loaded, "abc d").value
        == expected
        != ts.log_likelihood(model, "abc d").value
    )


def test_mistakes_are_named(model, tmp_path):
    calls = [
        (lambda: model.encode([[3] * 50]), "reads at most 40"),
        (lambda: model.encode([[3, 99]]), "row 0 holds 99"),
        (lambda: model.encode([""]), "no tokens"),
        (lambda: model.prompted(["da", "db", "e"], "d"), "but row 2 does not"),
        (lambda: model.conditionals(["ab"]), "given the later ones"),
        (lambda: ts.fit(model, ["ab"]), "trained with transformers"),
        (lambda: ts.save(model, tmp_path / "model"), "save_pretrained"),
        (lambda: ts.CausalLM(model.network.base_model, model.tokenizer), "no head"),
    ]
    for call, message in calls:
        with pytest.raises(ValueError, match=message):
            call()
