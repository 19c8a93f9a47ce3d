"""Which of DistilBERT's layers hold part of speech, and did training put it there?

Run: python examples/part_of_speech.py en_ewt-ud-dev.conllu [plot.png]

The file is the dev set of the Universal Dependencies English Web Treebank (CC BY-SA
4.0). This needs torch, transformers, conllu and matplotlib.
"""

import sys
from pathlib import Path

import conllu
import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer

import skrep

NAME = "distilbert/distilbert-base-uncased"
model, tokenizer = AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
parsed = conllu.parse(Path(sys.argv[1]).read_text("utf-8"))
parsed = [[word for word in s if isinstance(word["id"], int)] for s in parsed]
sentences = [[word["form"] for word in s] for s in parsed]
words = [(i, w["form"].lower(), w["upos"]) for i, s in enumerate(parsed) for w in s]
sentence, form, tag = map(np.array, zip(*words, strict=True))
train, test = np.flatnonzero(sentence % 5), np.flatnonzero(sentence % 5 == 0)

layers = skrep.extract_words(model, tokenizer, sentences)
nets = (skrep.random_twin(model, random_state=seed) for seed in range(3))
twins = [skrep.extract_words(net, tokenizer, sentences) for net in nets]
design = {"cv": [(train, test)], "groups": sentence, "types": form, "random_state": 0}
probe = skrep.RidgeProbeClassifier(1e-2)
report = skrep.probe_layers(
    layers, {"UPOS": tag}, random_layers=twins, probe=probe, **design
)
print(report, skrep.cka_matrix({"hidden_0": layers["hidden_0"]}, layers), sep="\n\n")
report.plot().figure.savefig(
    sys.argv[2] if sys.argv[2:] else "part_of_speech.png", dpi=110
)

# State 3: the most accurate probe is not the most selective.
H = layers["hidden_3"]
mlp = make_pipeline(StandardScaler(), MLPClassifier(64, max_iter=30))
for probe in [*map(skrep.RidgeProbeClassifier, [1e-4, 0.1, 1, 10, 100]), mlp]:
    table = skrep.probe_layers(H, tag, probe=probe, **design).table
    print(
        getattr(probe, "alpha", "MLP"),
        table["score"].round(3),
        table["selectivity"].round(2),
    )
nearest = skrep.NNErrorScorer(task="classification").fit(H[train], tag[train])
print(nearest.evaluate(H[test], tag[test]))
for name, layer in [("trained", H), ("twin", twins[0]["hidden_3"])]:
    mdl = skrep.MDLProbe(random_state=0).fit(layer, tag)
    print(
        f"MDL, {name}: {mdl.compression_:.2f} (counts alone "
        f"{mdl.chance_compression_:.2f})"
    )
