import json

import pytest
import torch

import qsdk
from chatting import chat_tokenizer
from qsdk._cli.running import Loading
from served import GOOD, served
from support import downloads

transformers, TEXTS, PATH = pytest.importorskip("transformers"), ["the user", "talk " * 9, "é"], "/v1/embeddings"


def save(folder, pooling, *more):
    tokenizer = chat_tokenizer("pieces")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = qsdk.quantize_model(transformers.BertModel(transformers.BertConfig(vocab_size=300, **sizes)).eval(), "int8")
    model.save_pretrained(folder)
    kinds = enumerate(("Transformer", "Pooling", *more))
    modules = [{"path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"} for n, kind in kinds]
    (folder / "1_Pooling").mkdir()
    for name, value in {
        "modules": modules,
        "1_Pooling/config": pooling,
        "sentence_bert_config": {"max_seq_length": 64},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return [model(torch.tensor([tokenizer.encode(text)]))[0][0].detach() for text in TEXTS]


def embedded(server, texts, **options):
    return torch.tensor(
        [each.embedding for each in server.client.embeddings.create(model="tiny", input=texts, **options).data]
    )


def serving(name):
    return served(Loading(str(name), activations="float", serving=True).embedder())


@pytest.mark.parametrize(
    ("pooling", "more", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, ["Normalize"], lambda s: s.mean(0) / s.mean(0).norm()),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [], lambda s: torch.cat((s[0], s.amax(0)))),
        ({"pooling_mode": "lasttoken"}, [], lambda s: s[-1]),
        (
            {"pooling_mode": "weightedmean"},
            [],
            lambda s: sum(n * row for n, row in enumerate(s, 1)) / sum(range(len(s) + 1)),
        ),
    ],
)
def test_a_text_is_pooled_as_the_model_says_whatever_comes_with_it(tmp_path, pooling, more, pool):
    expected = torch.stack([pool(states) for states in save(tmp_path, pooling, *more)])
    with serving(tmp_path) as server:
        torch.testing.assert_close(embedded(server, TEXTS, encoding_format="float"), expected, atol=1e-4, rtol=0)
        server.client._strict_response_validation = False  # the client asks for base64, which its own type lacks
        torch.testing.assert_close(
            embedded(server, server.model.tokenizer.encode(TEXTS[0])), expected[:1], atol=1e-4, rtol=0
        )


def test_what_would_give_another_vector_is_refused(tmp_path, server):
    assert "no pooling" in server.refusal({"input": "a"}, PATH)["message"]
    save(tmp_path, {"pooling_mode": "mean"})
    with serving(tmp_path) as embedder:
        assert embedder.refusal({"input": "q" * 65}, PATH)["code"] == "context_length_exceeded"
        assert "check_embedding_ctx_length" in embedder.refusal({"input": [[7, 8, 9]]}, PATH)["message"]
        assert embedder.refusal({"input": "a", "dimensions": 8}, PATH)["param"] == "dimensions"
        assert embedder.refusal(GOOD)["code"] == "unsupported_model"


def test_a_module_that_qsdk_lacks_is_refused(tmp_path):
    save(tmp_path, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(qsdk.QsdkError, match="LSTM"):
        serving(tmp_path)


@downloads
def test_a_real_model_tells_near_texts_from_far_ones():
    with serving("sentence-transformers/all-MiniLM-L6-v2") as server:
        cat, kitten, tax = embedded(
            server, ["A cat sleeps.", "A kitten naps.", "Taxes are due."], encoding_format="float"
        )
    assert cat @ kitten > 0.6 > 0.2 > cat @ tax and cat.norm() == pytest.approx(1)
