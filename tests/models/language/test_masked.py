import sys

import numpy as np
import pytest
import torch

import torchstein as ts
from tests.calibration import assert_level
from torchstein._support.randomness import make_generator

transformers = pytest.importorskip("transformers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [".", "7", *(first + second for first in "bcdfg" for second in "aeiou")]


def tiny(architecture="Bert"):
    vocabulary = {word: k for k, word in enumerate(SPECIAL + WORDS)}
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=20,
        initializer_range=0.4,
        pad_token_id=0,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = getattr(transformers, f"{architecture}ForMaskedLM")(config)
    return ts.MaskedLM(network, transformers.BertTokenizer(vocab=vocabulary))


@pytest.fixture
def model(device):
    return tiny().to(device)


def sentences(count, longest=30):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(1, longest))) for _ in range(count)]


@pytest.mark.parametrize("architecture", ["Bert", "Roberta", "DistilBert", "ConvBert", "FNet"])
def test_logits_match_the_whole_network_on_each_sentence_alone(architecture, device):
    model, texts = tiny(architecture).to(device), sentences(6, longest=16)
    codes = model.encode(texts).codes
    positions = torch.tensor([len(text.split()) - 1 for text in texts], device=device)
    found = model.masked_logits(codes, positions)
    assert model.network.training
    for text, logits in zip(texts, found, strict=True):
        masked = model.tokenizer(" ".join([*text.split()[:-1], "[MASK]"]), return_tensors="pt")
        expected = model.network.eval()(input_ids=masked["input_ids"].to(device)).logits[0, -2]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_head_sees_one_position_of_each_sentence_once(model):
    shapes = []
    head = model.network.get_output_embeddings()
    head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    ts.gof_test(model, sentences(150), rng=0)
    assert {shape[1] for shape in shapes} == {1}
    assert sum(shape[0] for shape in shapes) == 150


def test_texts_and_token_ids_are_the_same_data(model):
    texts = sentences(5, longest=10)
    codes = model.encode(texts).codes
    bare = model.tokenizer(texts, add_special_tokens=False)["input_ids"]
    for ids in (bare, model.tokenizer(texts, padding=True, return_tensors="pt")):
        assert torch.equal(model.encode(ids).codes, codes)
    assert model.tokenizer.mask_token_id not in model.encode(["ba [MASK]"]).codes[0, :-2]
    assert model.decode(model.encode(["ba ce", ""]).codes).tolist() == ["ba ce", ""]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_data(model, side):
    texts = sentences(5, longest=10)
    codes, padded = (
        model.encode(texts).codes,
        model.tokenizer(texts, padding=True, padding_side=side),
    )
    ids, attended = torch.tensor(padded["input_ids"]), torch.tensor(padded["attention_mask"])
    other_filler = {"input_ids": ids.where(attended == 1, 9), "attention_mask": attended}
    for data in (padded, ids, other_filler, [model.tokenizer(text) for text in texts]):
        assert torch.equal(model.encode(data).codes, codes)
    assert torch.equal(model.encode(model.tokenizer(texts[0])).codes, model.encode(texts[0]).codes)


def test_a_protein_is_read_letter_by_letter(tmp_path):
    words = ["<cls>", "<pad>", "<eos>", "<unk>", *"ACDEFGHIKLMNPQRSTVWY", "<mask>"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.EsmConfig(vocab_size=25, num_hidden_layers=1, pad_token_id=1, **sizes)
    tokenizer = transformers.EsmTokenizer(str(tmp_path / "vocab.txt"))
    model = ts.MaskedLM(transformers.EsmForMaskedLM(config), tokenizer)
    assert model.encode(["MKVW"]).codes[0, :-2].tolist() == [words.index(a) for a in "MKVW"]
    tokens = model.encode(["MKV<mask>WAA"]).codes[0, :-2].tolist()
    assert "".join(words[token] for token in tokens if token != 3) == "MKVWAA"
    assert "like '" in model.summary_name("embedding", 0)
    with pytest.raises(ValueError, match="does not know 2 of the text's 2 tokens"):
        model.encode(["mkvw", "aaw"])


def test_special_spellings_are_text_though_they_are_pieces_of_the_vocabulary():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *"<>/abdkmps"]
    tokenizer = transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    model = ts.MaskedLM(tiny().network, tokenizer)
    codes = model.encode(["a<mask>b", "</s><pad>"]).codes
    assert [text.replace(" ", "") for text in model.decode(codes)] == ["a<mask>b", "</s><pad>"]
    assert all(min(row[: row[-2]]) > 4 for row in codes.tolist())


def test_long_texts_are_windowed_without_looking_at_their_tokens(model):
    rising = list(range(5, 32))
    codes = model.encode([rising] * 400).codes.long()
    assert codes.shape[1] == model.n_sites + 2
    tested = codes.gather(1, codes[:, -1:] - 1)[:, 0]
    assert set(tested.tolist()) == set(rising)
    assert set(codes[(tested > 13) & (tested < 23), -1].tolist()) == {model.n_sites // 2 + 1}
    falling = model.encode([rising[::-1]] * 400).codes.long()
    assert torch.equal(falling.gather(1, falling[:, -1:] - 1)[:, 0], 36 - tested)


def test_empty_sentences_add_nothing(model):
    versions = model.versions(
        model.encode(["", "ba ce", " "]).codes, 5, make_generator(0, "test", model.device)
    )
    assert not any(values[:, ::2].any() for values in versions.summaries.values())
    assert ts.gof_test(model, ["", "ba ce", " "], rng=0).n_rows == 3


@pytest.mark.parametrize("n_rows", [1, 25])
def test_tokens_that_the_model_drew_hold_the_level(model, n_rows):
    data = model.encode(sentences(n_rows))
    pvalues = [
        ts.gof_test(model, model.redraw(data, rng=k), n_resamples=99, rng=k).pvalue
        for k in range(100)
    ]
    assert_level(pvalues, uniform=n_rows > 1)


@pytest.mark.parametrize(("temperature", "direction"), [(0.5, 1), (2.0, -1)])
def test_a_wrong_temperature_is_found(model, temperature, direction):
    data = model.redraw(sentences(400), temperature=temperature, rng=0)
    result = ts.gof_test(model, data, rng=0)
    assert result.pvalue <= 0.01
    own = next(f for f in result.findings if f.kind == "confidence")
    assert own.direction * (-1 if "below" in own.description else 1) == direction


@pytest.mark.parametrize("hook", ["logits", "masked_logits"])
def test_a_subclass_states_its_own_law(model, hook):
    def sharper(self, *arguments):
        return 2 * getattr(ts.MaskedLM, hook)(self, *arguments)

    sharp = type("Sharp", (ts.MaskedLM,), {hook: sharper})(model.network, model.tokenizer)
    data = model.redraw(sentences(300, longest=6), temperature=0.5, rng=0)
    assert ts.gof_test(model, data, rng=0).pvalue <= 0.01 < ts.gof_test(sharp, data, rng=0).pvalue


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no tokens"),
        (["", " "], "no tokens"),
        (["ba", None], "row 1 must be a string"),
        ([[5, 99]], "row 0 holds 99"),
        ([[5.5]], "whole numbers"),
        (3, "list of strings"),
    ],
)
def test_bad_data_is_refused(model, data, message):
    with pytest.raises(ValueError, match=message):
        model.encode(data)


def test_what_has_no_meaning_says_why(model, tmp_path):
    calls = [
        (lambda: ts.sample(model, 1), "joint"),
        (lambda: ts.GlauberSteinDiscrepancy(model)(["ba"]), "joint|never holds"),
        (lambda: ts.fit(ts.MaskedLM, ["ba"]), "trained with transformers"),
        (lambda: ts.fit(model, ["ba"]), "trained with transformers"),
        (lambda: ts.gof_test(model, ["ba"], refit=True), "trained with transformers|joint"),
        (lambda: ts.save(model, tmp_path / "model"), "save_pretrained"),
        (lambda: model.conditionals(["ba"]), "never holds"),
    ]
    for call, message in calls:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_folder_loads_from_safetensors_and_never_from_pickle(model, tmp_path):
    model.network.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    loaded = ts.MaskedLM.from_pretrained(tmp_path).to(model.device)
    codes, sites = model.encode(["ba ce di"]).codes, torch.arange(3, device=model.device)
    torch.testing.assert_close(loaded.logits(codes, sites), model.logits(codes, sites))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        ts.MaskedLM.from_pretrained(tmp_path)


def test_a_network_without_a_trained_head_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="no head"):
        ts.MaskedLM(model.network.base_model, model.tokenizer)
    model.network.base_model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a trained masked language model"):
        ts.MaskedLM.from_pretrained(tmp_path)


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="needs transformers"):
        ts.MaskedLM.from_pretrained("any")


def test_distilbert_knows_english_from_shuffled_english(device):
    try:
        model = ts.MaskedLM.from_pretrained("distilbert/distilbert-base-uncased").to(device)
    except OSError:
        pytest.skip("distilbert cannot be fetched")
    codes = model.encode(["She drank a cup of tea."]).codes
    guess = model.masked_logits(codes, torch.tensor([4], device=device)).argmax()
    assert model.tokenizer.decode(guess) == "of"
    rng, text = np.random.default_rng(0), "the old man walked to his house after work"
    shuffled = [" ".join(rng.permutation(text.split())) for _ in range(30)]
    assert ts.gof_test(model, shuffled, rng=0).pvalue <= 0.01
    assert ts.gof_test(model, model.redraw(shuffled, rng=0), rng=0).pvalue > 0.001
