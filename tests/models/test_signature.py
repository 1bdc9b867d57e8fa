import numpy as np
import pytest
import torch
from torch import nn

from concap_scale.errors import InputError
from concap_scale.models import check_model, open_model
from tests.models.support import NO_DOUBTS, X, perceptron

pytestmark = [NO_DOUBTS, pytest.mark.filterwarnings("ignore:.*torch.jit")]

ROWS = {"x": X.astype(np.float64), "site": np.array([0, 1, 1, 0, 2], np.uint8), "flipped": np.arange(5) > 2}
IDS = np.array([[4, 2, 3, 1], [5, 6, 0, 0], [7, 1, 2, 0]])
MASK = (IDS > 0).astype(np.int64)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.sites = perceptron(), nn.Embedding(3, 6)

    def forward(self, x, site, flipped):
        return self.body(torch.where(flipped[:, None], -x, x) + self.sites(site))


class Bag(nn.Module):
    class_names = ("no", "yes")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(8, 3, padding_idx=0), nn.Linear(3, 2)

    def forward(self, input_ids, attention_mask=None):
        states = (self.words(input_ids) + 1).tanh()
        return self.head((states if attention_mask is None else states * attention_mask[..., None]).sum(1))


class NamingBag(Bag):
    def get_input_embeddings(self):
        return self.words


def test_several_inputs_go_in_by_name_in_their_own_types():
    module = Conditioned().eval()
    rows = ROWS | {"site": ROWS["site"].astype(np.int64)}
    x, site, flipped = torch.tensor(X), torch.tensor(rows["site"]), torch.tensor(rows["flipped"])
    expected = torch.autograd.functional.jacobian(lambda z: module(z, site, flipped).sum(0), x).permute(1, 0, 2)
    exported = torch.export.export(module, (x[:2], site[:2]), {"flipped": flipped[:2]})
    for given, data in [(module, ROWS), (torch.jit.script(module), rows), (exported, rows)]:
        model = open_model(given).for_rows(data, "x")
        assert check_model(model, data).n_features == 6
        found = model.build().tangents(data)
        np.testing.assert_allclose(found.weights, expected, atol=1e-6)
        np.testing.assert_array_equal(found.features, X, strict=True)


@pytest.mark.parametrize(
    ("rows", "key", "message"),
    [
        (ROWS | {"age": X}, "x", "'age', which the model does not take. It takes x, site, flipped"),
        ({"x": X, "site": ROWS["site"]}, "x", "needs flipped"),
        (ROWS, "pixels", "no array 'pixels'"),
        (ROWS, None, "--input-key.*--layer, such as sites"),
        (X, None, "needs the inputs x, site, flipped"),
        (ROWS | {"site": ROWS["site"] + 9}, "x", "site as uint8.*vocabulary"),
    ],
)
def test_inputs_that_do_not_fit(rows, key, message):
    with pytest.raises(InputError, match=message):
        check_model(open_model(Conditioned()).for_rows(rows, key), rows)


@pytest.mark.parametrize(("mask", "key"), [(MASK, None), (MASK, "input_ids"), (MASK / 1, "attention_mask")])
def test_tokens_are_measured_from_the_embedding_that_the_model_names(mask, key):
    rows, module = {"attention_mask": mask, "input_ids": IDS}, NamingBag()
    model = open_model(module).for_rows(rows, key)
    assert model.layer == "words" and check_model(model, rows).class_names == ["no", "yes"]
    found = model.build().tangents(rows)
    np.testing.assert_array_equal(found.features, module.words(torch.tensor(IDS)).detach().flatten(1))
    assert (found.weights.reshape(3, 2, 4, 3).any(axis=(1, 3)) == MASK).all()


def test_padding_without_a_mask_is_refused():
    for rows in (IDS.astype(np.float32), {"input_ids": IDS}, {"input_ids": IDS[:, ::-1]}):
        for model in (open_model(NamingBag()), open_model(Bag(), layer="words")):
            with pytest.raises(InputError, match=r"padded.*attention_mask"):
                model.for_rows(rows, None)
    for unpadded in (IDS + (IDS == 0), IDS[:, :3] * [0, 1, 1] + [0, 0, 1]):  # The second has a start token of 0.
        assert open_model(NamingBag()).for_rows({"input_ids": unpadded}, None).layer == "words"


def test_chosen_outputs_take_only_their_own_backward_passes():
    module, passes = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 50)), []
    module[1].register_full_backward_hook(lambda *_: passes.append(1))
    whole = open_model(module).build().tangents(X)
    model = open_model(module, outputs=[49, 0, 7])
    assert check_model(model, X).n_outputs == 3
    passes.clear()
    found = model.build().tangents(X)
    np.testing.assert_array_equal(found.weights, whole.weights[:, [49, 0, 7]])
    np.testing.assert_array_equal(found.logits, whole.logits[:, [49, 0, 7]])
    assert len(passes) == 3
    relative = model.build().tangents(X, relative=True)
    assert len(passes) == 3 + 2 and not relative.weights[:, 0].any()
    np.testing.assert_allclose(relative.weights, found.weights - found.weights[:, :1], atol=1e-6)
    np.testing.assert_array_equal(relative.logits, found.logits)
    single = open_model(module, outputs=[7]).build().tangents(X, relative=True)
    np.testing.assert_array_equal(single.weights, whole.weights[:, [7]])


@pytest.mark.parametrize(
    ("last", "outputs", "message"),
    [
        (nn.Identity(), [0, 3], "output 3, but the model has 3"),
        (nn.Identity(), [1, 1], "distinct"),
        (nn.Identity(), [], "distinct"),
        (nn.Identity(), [-1], "0 or more"),
        (nn.Softmax(1), [0, 1], "probabilities"),
    ],
)
def test_outputs_that_cannot_be_measured(last, outputs, message):
    with pytest.raises(InputError, match=message):
        check_model(open_model(nn.Sequential(perceptron(), last), outputs=outputs), X)
