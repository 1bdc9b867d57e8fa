"""A layer is measured only if all of the signal passes through it, and then on all its outputs that go on."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import concap_scale as cs
from tests.models.support import save_image_classifier, save_text_classifier, sentences
from tests.refusals.support import Applied, X, clear, definition, measure, perceptron, refused, trained

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


def residual(skip=lambda hidden: hidden):
    def forward(self, x):
        hidden = self.stem(x)
        return self.head(skip(hidden) + self.branch(hidden))

    torch.manual_seed(0)
    return Applied(forward, stem=nn.Linear(6, 8), branch=nn.Linear(8, 8), head=nn.Linear(8, 3))


@pytest.mark.parametrize("skip", [torch.clone, torch.detach, lambda hidden: 0.01 * hidden])
def test_a_branch_is_refused(skip):
    assert refused(residual(skip), layer="branch").codes == ("bypassed_layer",)


def test_a_branch_is_found_although_the_first_points_are_equal():
    assert refused(residual(), np.r_[np.tile(X[:1], (8, 1)), X], layer="branch").codes == ("bypassed_layer",)


def test_a_profile_leaves_a_branch_out_and_a_linear_network_has_0_bits(tmp_path):
    profile = cs.analysis.layers(residual(), 3 * X, workers=1, context=False)
    assert profile.layers == ("stem", "head") and profile.bits == pytest.approx([0, 0], abs=1e-9)
    assert profile.notes == (
        "branch was left out. Part of the signal goes around it, so there is no network after it.",
    )
    assert any("one linear classifier" in note for note in profile.results[0].notes)
    with pytest.raises(cs.InputError, match="goes around"):
        cs.analysis.layers(residual(), X, ["stem", "branch"], tmp_path)
    assert not list(tmp_path.glob("*.zarr"))
    assert cs.analysis.layers(residual(), X, accept="bypassed_layer", context=False).layers == (
        "stem",
        "branch",
        "head",
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda steps, state: torch.cat([steps.mean(1), state[-1]], 1),
        lambda steps, state: torch.cat([state[0], state[1]], 1),
    ],
)
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_recurrent_layer_is_measured_on_what_the_head_reads(read, batch_first):
    def features(self, x):
        steps, (state, _) = self.rnn(x.reshape(-1, 3, 2).transpose(0, int(not batch_first)))
        return 10 * read(steps.transpose(0, int(not batch_first)), state)

    torch.manual_seed(0)
    rnn = nn.LSTM(2, 4, 2, batch_first=batch_first)
    model = Applied(lambda self, x: self.head(features(self, x)), rnn=rnn, head=perceptron(8))
    assert measure(model, layer="rnn").bits == definition(model.head, features(model, torch.tensor(X)).detach())


def test_a_mask_that_a_layer_hands_on_is_no_part_of_the_signal():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = Applied(lambda _, pair: {"hidden": 1 * pair[0], "mask": 1 * pair[1]}), trained()

        def forward(self, x, mask):
            found = self.block((x, mask))
            return self.head(found["hidden"] * found["mask"])

    data = {"x": X, "mask": (np.random.default_rng(0).random(X.shape) < 0.8).astype(np.float32)}
    assert clear(Masked(), data, layer="block").bits == pytest.approx(clear(Masked(), data).bits)


def test_the_default_profile_of_a_resnet_is_its_trunk(tmp_path):
    module, _ = save_image_classifier(tmp_path)
    images = torch.randn(6, 3, 12, 12)
    layers = cs.analysis.layers(module, images, "resnet.encoder.stages.1*", outputs=[0, 1], context=False).layers
    block = "resnet.encoder.stages.1.layers.0"
    assert layers == (f"{block}.activation", block, "resnet.encoder.stages.1")


@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_the_default_profile_of_a_transformer_is_its_residual_stream(tmp_path, kind):
    module, tokenizer = save_text_classifier(tmp_path)
    module.config.n_layers = 2  # With one, only the first token is read, and its skip is the same in every text.
    module = type(module)(module.config)
    glob, block = "distilbert.transformer.layer.0*", "distilbert.transformer.layer.0"
    expected = (f"{block}.sa_layer_norm", f"{block}.output_layer_norm", block)
    if kind == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=17, pad_token_id=0, initializer_range=0.5, **sizes)
        module, glob = transformers.LlamaForSequenceClassification(config), "model.*"
        expected = ("model.embed_tokens", "model.layers.0", "model.norm")
    tokens = dict(tokenizer(sentences(8), padding=True, return_tensors="np", return_token_type_ids=False))
    assert cs.analysis.layers(module, tokens, glob, context=False).layers == expected


def test_columns_of_zeros_and_ones_or_a_second_input_go_around_too():
    deep, head = perceptron(6, 4), nn.Linear(6, 3)
    wide = Applied(lambda self, x: self.head(torch.cat([self.deep(x[:, :6]), x[:, 6:]], 1)), deep=deep, head=head)
    assert refused(wide, np.c_[X, X[:, :2] > 0], layer="deep").codes == ("bypassed_layer",)

    class Sited(nn.Module):
        def __init__(self):
            super().__init__()
            self.deep, self.site, self.head = deep, nn.Embedding(3, 2), head

        def forward(self, x, site):
            return self.head(torch.cat([self.deep(x), self.site(site)], 1))

    assert refused(Sited(), {"x": X, "site": np.arange(96) // 32}, layer="deep").codes == ("bypassed_layer",)


def test_left_padding_that_cannot_be_moved_is_refused_only_if_the_model_ignores_it():
    ids = np.random.default_rng(0).integers(1, 9, (40, 6)) * (np.arange(6) >= np.arange(40)[:, None] % 4)
    layers = {"words": nn.Embedding(9, 6, padding_idx=0), "head": trained()}
    bag = Applied(lambda self, x: self.head((self.words(x) * (x > 0)[:, :, None]).sum(1)), **layers)
    assert refused(bag, ids, layer="words").codes == ("depends_on_padding",)
    measure(bag, ids[:, ::-1], layer="words")
    measure(Applied(lambda self, x: self.head(self.words(x)[:, -1]), **layers), ids, layer="words")
