import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.causal.circuits import batches, scores, scoring
from knowmat.causal.circuits.steps import Step
from tests.causal.families import input_of, logits, model_of
from tests.causal.gpt2_by_hand import ByHand
from tests.causal.toy import edges_by_definition, kept_by_definition, toy

pytestmark = pytest.mark.filterwarnings("ignore:The pairs' mean effect")
KEYS = ["sender", "receiver", "port"]
NEURONS = ["blocks.*.attn[*]", "blocks.*.mlp.1[*]"]


def circuit(model, clean, corrupt, target=0, against=1, **options):
    return km.circuit(model, clean, corrupt, target, against, progress=False, **options)


def toy_pairs(count=3):
    clean = torch.randn(count, 4, 5).double()
    return clean, clean + 0.5 * torch.randn_like(clean)


def assert_same_edges(found, expected, tolerance=1e-9):
    found = found.set_index(KEYS)["effect"].sort_index()
    expected = expected if expected.ndim == 1 else expected.set_index(KEYS)["effect"]
    pd.testing.assert_series_equal(found, expected.sort_index(), rtol=0, atol=tolerance)


def assert_sums_hold(C, tolerance=1e-9):
    for end, names in ("receiver", C.nodes.index[1:]), ("sender", C.nodes.index[:-1]):
        sums = C.edges.groupby(end)["effect"].sum()
        np.testing.assert_allclose(sums[names], C.nodes["effect"][names], atol=tolerance)


def real_change(model, clean, corrupt):
    change = logits(model, clean) - logits(model, corrupt)
    change = change[:, -1] if change.ndim == 3 else change
    return change[:, 0] - change[:, 1]


@pytest.mark.parametrize(
    ("form", "by_neuron"),
    [
        (("before", 4, "fused"), False),
        (("before", 2, "heads first"), False),
        (("after", 2, "fused"), False),
        (("parallel", 1, "keys first"), False),
        (("before", 2, "fused"), True),
        (("after", 4, "keys first"), True),
    ],
    ids=str,
)
def test_edges_and_real_runs_are_those_of_the_definition(form, by_neuron):
    model, (clean, corrupt) = toy(*form), toy_pairs()
    C = circuit(model, clean, corrupt, nodes=NEURONS if by_neuron else None)
    assert_same_edges(C.edges, edges_by_definition(model, clean, corrupt, by_neuron))
    circuits = [
        C.largest(0.2),
        *(C.edges.sample(frac=share, random_state=0) for share in (0.5, 0.9)),
    ]
    expected = [kept_by_definition(model, clean, corrupt, edges, by_neuron) for edges in circuits]
    assert C.faithfulness(circuits) == pytest.approx(expected, abs=1e-9)


@settings(max_examples=6)
@given(
    st.sampled_from(["before", "after", "parallel"]),
    st.sampled_from([1, 2, 4]),
    st.integers(0, 99),
    st.floats(0.3, 1),
)
def test_any_set_of_edges_on_other_pairs(norm, groups, seed, share):
    torch.manual_seed(seed)
    model, others = toy(norm, groups), toy_pairs(2)
    C = circuit(model, *toy_pairs(1))
    edges = C.edges.sample(frac=share, random_state=seed)
    assert C.faithfulness(edges, *others) == pytest.approx(
        kept_by_definition(model, *others, edges)
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt2 eager"])
def test_gpt2_agrees_with_one_written_by_hand(family):
    model = model_of(family)
    own = [
        (*torch.randint(50, (2, n, length)), torch.randperm(50)[: 2 * n].view(n, 2))
        for n, length in ((3, 6), (2, 4))
    ]
    clean, corrupt, answers = (
        [row[None] for batch in own for row in batch[part]] for part in range(3)
    )
    C, by_hand = circuit(model, clean, corrupt, *torch.cat(answers).T), ByHand(model)
    assert_same_edges(C.edges, by_hand.edges(own))
    assert C.faithfulness(40) == pytest.approx(by_hand.faithfulness(C.largest(40), own))


def test_pretrained_gpt2_agrees_with_one_written_by_hand(hub, data):
    import transformers

    name, rows = "openai-community/gpt2", pd.read_csv(data / "prompts" / "ioi.csv")[:1]
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    clean, corrupt = (
        tokenizer(list(rows[side]), return_tensors="pt") for side in ("clean", "corrupt")
    )
    C = circuit(model, clean, corrupt, rows["target"], rows["against"])
    own = [
        (
            clean.input_ids,
            corrupt.input_ids,
            torch.tensor([tokenizer.encode(rows["target"][0] + rows["against"][0])]),
        )
    ]
    assert len(C.edges) == 32_491
    assert_same_edges(C.edges, ByHand(model).edges(own), 2e-3)
    assert C.faithfulness(0.01) == pytest.approx(
        ByHand(model).faithfulness(C.largest(0.01), own), abs=1e-3
    )


# How many nodes there are beside the input and the output, and some of them.
DEFAULT_NODES = {
    "llama": (10, "model.layers.1.self_attn[3]", "model.layers.1.mlp"),
    "llama eager": (10, "model.layers.1.self_attn[3]", "model.layers.1.mlp"),
    "gemma2": (10, "model.layers.0.self_attn[0]", "model.layers.0.mlp"),
    "neox": (10, "gpt_neox.layers.0.attention[1]", "gpt_neox.layers.0.mlp"),
    "bloom": (10, "transformer.h.0.self_attention[3]", "transformer.h.0.mlp.dense_4h_to_h"),
    "bert": (10, "bert.encoder.layer.0.attention.self[2]", "bert.encoder.layer.0.output.dense"),
    "t5": (
        24,
        "encoder.block.0.layer.1.DenseReluDense",
        "decoder.block.0.layer.1.EncDecAttention[0]",
    ),
    "torch": (10, "encoder.layers.0.self_attn[2]", "encoder.layers.1.linear2"),
    "vit": (10, "blocks.0.attn[3]", "blocks.1.mlp"),
    "swin": (11, "layers.0.blocks.1.attn[1]", "layers.1.blocks.0.mlp"),
    "resnet": (5, "layer1.1.conv2", "layer2.0.conv2"),
    "mobilenet": (7, "features.3.block", "features.11.block"),
}


@pytest.mark.parametrize("family", DEFAULT_NODES)
def test_any_family(family):
    model, clean, corrupt = model_of(family), input_of(family, 2), input_of(family, 2)
    C, (count, *names) = circuit(model, clean, corrupt), DEFAULT_NODES[family]
    assert set(names) <= set(C.nodes.index) and len(C.nodes) == count + 2
    assert set(C.edges["port"]) == ({""} if "net" in family else {"", "q", "k", "v"})
    # Some of these models round a norm or a softmax to float32.
    assert C.effect == pytest.approx(float(real_change(model, clean, corrupt).mean()), abs=1e-6)
    assert_sums_hold(C, 1e-5)
    assert_same_edges(C.edges, circuit(model, clean, corrupt, batch_size=1).edges, 1e-5)

    # Patching all the edges out of a node sets the node, which a hook can do too.
    one, other = input_of(family), input_of(family)
    kept = C.faithfulness([0, 1.0, *(C.edges[C.edges["sender"] != n] for n in names)], one, other)
    edited = (km.intervene(model, name, source=other) for name in names)
    expected = [
        float(real_change(own, one, other) / real_change(model, one, other)) for own in edited
    ]
    assert kept == pytest.approx([0, 1, *expected], abs=1e-5)


@pytest.mark.parametrize("kind", ["fused", "heads first"])
def test_a_nodes_interval_is_that_of_the_pairs_own_contributions(kind):
    model, (clean, corrupt) = toy("before", 2, kind), toy_pairs(5)
    each = [
        km.matrix(model, a[None], baseline=b[None]).heads()["blocks.0.attn"]
        for a, b in zip(clean, corrupt, strict=True)
    ]
    effects = [float((heads[0] - heads[1])[2].sum()) for heads in each]
    interval = scipy.stats.ttest_1samp(effects, 0).confidence_interval()
    found = circuit(model, clean, corrupt).nodes.loc["blocks.0.attn[2]"]
    assert found.tolist() == pytest.approx([np.mean(effects), *interval])


def test_a_model_that_mixes_a_batch_or_takes_none_runs_pair_by_pair():
    model, (clean, corrupt) = toy(), toy_pairs()
    expected = circuit(model, clean, corrupt).edges
    assert_same_edges(circuit(lambda x: model(x + (x - x.mean(0))), clean, corrupt).edges, expected)
    assert_same_edges(circuit(lambda x: model(x.view(1, 4, 5)), clean, corrupt).edges, expected)


def test_pruning_keeps_the_largest_units_and_one_node_for_the_rest():
    model, (clean, corrupt) = toy(), toy_pairs()
    every = circuit(model, clean, corrupt, nodes=NEURONS)
    C = circuit(model, clean, corrupt, nodes=NEURONS, most_units=5)
    largest = every.nodes.filter(like="mlp", axis=0)["effect"].abs().nlargest(5).index
    assert set(C.nodes.filter(like="mlp", axis=0).index) == {
        *largest,
        "blocks.0.mlp.1[rest]",
        "blocks.1.mlp.1[rest]",
    }
    renamed = {
        n: n.partition("[")[0] + "[rest]" for n in every.nodes.index.difference(C.nodes.index)
    }
    assert_same_edges(C.edges, every.edges.replace(renamed).groupby(KEYS)["effect"].sum())
    assert_same_edges(circuit(model, clean, corrupt, nodes=C.nodes.index).edges, C.edges)


@pytest.mark.parametrize(
    ("family", "nodes"),
    [
        ("resnet", ["layer2[*]", "layer3.0.act1[*]", "layer4.0.conv2[2]", "layer4[1]"]),
        ("mobilenet", ["features.3.block.1[*]", "features.4.block.2[1]", "features.5[*]"]),
        (
            "llama",
            [
                "model.layers.0.self_attn[1]",
                "model.layers.0.mlp.act_fn[*]",
                "model.layers.1.self_attn[2]",
            ],
        ),
        (
            "gpt2",
            [
                "transformer.drop",
                "transformer.h.0.mlp.c_fc[3]",
                "transformer.h.0[5]",
                "transformer.h.1.ln_2[*]",
            ],
        ),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_named_nodes_leave_all_other_parts_on_the_paths(family, nodes):
    model, clean, corrupt = model_of(family), input_of(family), input_of(family)
    C = circuit(model, clean, corrupt, nodes=nodes)
    assert_sums_hold(C, 1e-6)
    names = C.nodes.iloc[1:-1]["effect"].abs().groupby(lambda name: name.partition("[")[0]).idxmax()
    assert len(names) == len(nodes)
    kept = C.faithfulness([C.edges[C.edges["sender"] != name] for name in names])
    edited = (km.intervene(model, name, source=corrupt) for name in names)
    expected = [float(real_change(own, clean, corrupt)) / C.effect for own in edited]
    assert kept == pytest.approx(expected, abs=1e-6)


def test_a_channels_effect_is_its_contribution():
    model, clean, corrupt = model_of("resnet"), input_of("resnet"), input_of("resnet")
    units = km.matrix(model, clean, [0, 1], baseline=corrupt).through("layer2")["layer2"]
    found = circuit(model, clean, corrupt, nodes="layer2[*]").nodes["effect"][1:-1]
    assert_close(
        torch.tensor(found.tolist(), dtype=torch.float64), (units[0] - units[1]).sum((0, 2, 3))
    )


def test_lora_adds_no_nodes():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, pair = (
        peft.get_peft_model(model_of("llama"), config).double().eval(),
        (input_of("llama"), input_of("llama")),
    )
    found = circuit(model, *pair)
    merged = circuit(model.merge_and_unload(), *pair)
    assert_same_edges(
        found.edges.replace(r"^base_model\.model\.", "", regex=True), merged.edges, 1e-6
    )


def test_padding_positions_and_metrics():
    model, (a, b) = model_of("gpt2"), torch.randint(1, 50, (2, 2, 6))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    bare = [[ids[:1], ids[1:, :4]] for ids in (a, b)]
    expected = circuit(model, *bare, [3, 4], [5, 6]).edges
    padded = [{"input_ids": ids, "attention_mask": mask} for ids in (a, b)]
    assert_same_edges(circuit(model, *padded, [3, 4], [5, 6]).edges, expected)
    assert_same_edges(circuit(model, a, b, [3, 4], [5, 6], at=[5, 3]).edges, expected)

    def metric(output, i):
        return output.logits[0, -1, 3 + i] - output.logits[0, -1, 5 + i]

    assert_same_edges(km.circuit(model, *bare, metric=metric).edges, expected)
    C = km.circuit(model, a, b, metric=lambda output, i: output.logits[0, -1].softmax(0)[3])
    change = model(a).logits[:, -1].softmax(1) - model(b).logits[:, -1].softmax(1)
    assert C.effect == pytest.approx(float(change[:, 3].mean()))
    assert_sums_hold(C)


def test_by_default_the_top_output_at_clean_stands_against_that_at_corrupt():
    model, clean, corrupt = model_of("vit"), input_of("vit"), input_of("vit")
    target = int(model(clean).argmax())
    against = next(n for n in model(corrupt)[0].argsort(descending=True).tolist() if n != target)
    assert_same_edges(
        km.circuit(model, clean, corrupt).edges,
        circuit(model, clean, corrupt, target, against).edges,
    )


def test_the_curve_and_its_cmd():
    C = circuit(toy(), *toy_pairs())
    curve, shares = (
        C.faithfulness(None, *toy_pairs(2)),
        [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0],
    )
    assert (curve.pairs, curve.held_out, curve.kept.iloc[-1]) == (2, True, 1) and C.curve is curve
    misses = 1 - torch.tensor(C.faithfulness(shares))
    assert C.faithfulness().cmd == pytest.approx(
        float(torch.trapezoid(misses.abs(), torch.tensor(shares))), abs=1e-6
    )


def test_json_opens_without_the_model(tmp_path):
    C = circuit(toy(), *toy_pairs(1))
    curve = C.faithfulness()
    C.save(tmp_path / "c.json")
    json.loads((tmp_path / "c.json").read_text(), parse_constant=pytest.fail)
    for again in km.load(tmp_path / "c.json"), pickle.loads(pickle.dumps(C)):
        pd.testing.assert_frame_equal(again.edges, C.edges)
        pd.testing.assert_frame_equal(again.nodes, C.nodes)
        assert (again.faithfulness().cmd, again.faithfulness(0.1)) == (
            curve.cmd,
            C.faithfulness(0.1),
        )
        with pytest.raises(km.InvalidInput, match="no model to run"):
            again.faithfulness(17)
    for text, message in (
        ('{"knowmat_circuit_format": 2}', "newer"),
        ("{", "damaged"),
        ("[]", "no circuit"),
    ):
        (tmp_path / "c.json").write_text(text)
        with pytest.raises(km.StoreError, match=message):
            km.load(tmp_path / "c.json")


def test_a_circuit_of_format_1_opens():
    C = km.load(Path(__file__).parents[1] / "promises" / "circuit-1.json")
    assert (len(C.nodes), C.pairs, C.curve.kept.iloc[-1]) == (7, 2, 1)
    assert_sums_hold(C)


def test_the_self_check_sees_a_wrong_push_and_a_wrong_operation(monkeypatch):
    model, pairs = toy(), toy_pairs()
    C, pushed, run = circuit(model, *pairs), scores.sent_through, Step.run

    def too_large(step, given):
        sent = pushed(step, given)
        return type(sent)(sent.nodes, sent.stack * 1.0001) if sent and step.has_weights else sent

    monkeypatch.setattr(scores, "sent_through", too_large)
    with pytest.raises(km.Inexact, match="miss its effect"):
        circuit(model, *pairs)
    monkeypatch.setattr(Step, "run", lambda step, stacks: run(step, stacks) * 1.0001)
    with pytest.raises(km.Inexact, match="miss its own output"):
        C.faithfulness(5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precisions(dtype):
    model, pair = model_of("llama"), (input_of("llama", 2), input_of("llama", 2))
    change = (logits(model, pair[0]) - logits(model, pair[1]))[:, -1]
    targets, rivals = change.argmax(1), change.argmin(1)  # A share of a small effect says little.
    exact = circuit(model, *pair, targets, rivals)
    kept = exact.faithfulness(60)
    with torch.inference_mode():
        C = circuit(model.to(dtype), *pair, targets, rivals)
        assert C.faithfulness(exact.largest(60)) == pytest.approx(
            kept, abs=30 * torch.finfo(dtype).eps
        )
    assert_same_edges(C.edges, exact.edges, 30 * torch.finfo(dtype).eps)


class Steered(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = toy()

    def forward(self, x):
        logits = self.inner(x)
        return logits if logits.sum() > -100 else -logits


def test_a_model_whose_python_follows_its_layers_is_scored_and_not_run():
    C = circuit(Steered(), *toy_pairs())
    assert_sums_hold(C)
    with pytest.raises(km.UnsupportedOperation, match="Python's own code"):
        C.faithfulness(5)


def ids(*rows):
    return [torch.tensor([row]) for row in rows]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corrupt": ids([4, 5, 6], [7, 8, 9])}, r"pair 1 differ in length.*\(1, 2\)"),
        ({"corrupt": ids([4, 5, 6], [1, 2])}, "pair 1 are the same"),
        ({"corrupt": ids([4, 5, 6], [1, 3], [1, 4])}, "equally many"),
        ({"clean": ids([1, 2], [3, 4]), "corrupt": ids([3, 4], [1, 2])}, "no real difference"),
        ({"clean": ["a text", "another"]}, "Tokenise"),
        ({"clean": []}, "list of inputs"),
        ({"clean": [torch.ones(2, 3, dtype=torch.long)] * 2}, "is a batch"),
        ({"nodes": ["transformer.h.*.ffn"]}, "No layer .* nearest"),
        ({"nodes": ["transformer.h.0.attn[4]"]}, "it has 4 heads"),
        ({"nodes": ["transformer.h.0.mlp.act", "transformer.h.0.mlp.act[2]"]}, "same numbers"),
        ({"nodes": ["transformer.h.0.mlp", "nope[rest]"]}, "No layer"),
        ({"nodes": []}, "names no part"),
        ({"target": [1, 2, 3]}, "3 entries for 2 pairs"),
        ({"target": 50}, "pair 0: There is no output 50"),
        ({"target": 1}, "same output"),
        ({"at": 2}, "no position"),
        ({"metric": lambda output, i: 0}, "takes the place"),
        (
            {"target": None, "against": None, "metric": lambda output, i: output.logits},
            "one number",
        ),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"clean": ids([1, 2, 3], [1, 2]), "corrupt": ids([4, 5, 6], [1, 3])} | change
    with pytest.raises(km.InvalidInput, match=message):
        circuit(model_of("gpt2"), **arguments)


def test_bad_arguments_of_a_real_run():
    C = circuit(toy(), *toy_pairs(2), [0, 1], [1, 2])
    for arguments, message in [
        ((1.5,), "share of them"),
        ((C.edges.assign(port="x"),), "no edge from"),
        ((C.nodes,), "rows of C.edges"),
        ((5, toy_pairs()[0]), "clean= and corrupt="),
        ((5, *toy_pairs(2)), "their own target"),
    ]:
        with pytest.raises(km.InvalidInput, match=message):
            C.faithfulness(*arguments)


def test_other_pairs_keep_what_all_the_first_ones_shared():
    pairs = toy_pairs()
    C = circuit(toy(), *pairs, [0, 0, 0], 1)
    assert C.faithfulness(10, *pairs, [0, 0, 0]) == C.faithfulness(10)
    C = circuit(toy(), *pairs, 0, [1, 2, 1])
    assert C.faithfulness(10, *pairs, against=[1, 2, 1]) == C.faithfulness(10)


def test_a_chain_of_layers_needs_its_units_named():
    model = nn.Sequential(
        nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)
    ).double()
    clean, corrupt = 3 * torch.randn(2, 4, 3).double()
    with pytest.raises(km.InvalidInput, match=r"nodes=\['\d\[\*\]'\]"):
        circuit(model, clean, corrupt)
    C = circuit(model, clean, corrupt, nodes=["1[*]", "3[*]"])
    assert len(C.edges) == 4 + 4 * 5 + 5
    assert_sums_hold(C)


def test_a_model_in_training_mode_is_refused_before_it_learns():
    model, clean, corrupt = model_of("resnet").train(), input_of("resnet"), input_of("resnet")
    before = model.bn1.running_mean.clone()
    with pytest.raises(km.TrainingMode):
        km.circuit(model, clean, corrupt)
    with pytest.raises(km.TrainingMode):
        km.intervene(lambda x: model(x), "layer1", source=corrupt)
    assert model.bn1.running_mean.equal(before)


def test_an_effect_that_may_be_zero_gets_a_warning():
    clean, corrupt = toy_pairs(1)
    with pytest.warns(RuntimeWarning, match="cannot be told from zero"):
        circuit(toy(), torch.cat([clean, corrupt * 1.01]), torch.cat([corrupt, clean]))


@pytest.mark.parametrize(
    ("module", "message"), [(scoring, "edges, which need"), (batches, "graph of one pair")]
)
def test_what_cannot_fit_is_refused_before_any_score(module, message, monkeypatch):
    monkeypatch.setattr(module, "free_memory", lambda device: 20_000)
    monkeypatch.setattr(scoring, "edge_scores", pytest.fail)
    with pytest.raises(km.TooLarge, match=message):
        circuit(toy(), *toy_pairs())
