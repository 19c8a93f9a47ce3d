"""
Which encoder suits my data?
============================

Three text encoders read the names of 1,128 molecules, and a probe predicts each one's
solubility in water. Every encoder chooses its own layer, and the score allows for that.
The words of the names alone are the baseline.

.. image:: /images/encoders.png

The middle of DistilBERT gives an R² of 0.46, and is clearly ahead. E5 gives 0.38,
MiniLM 0.35, and the words nothing.

Run it with the path of the ESOL table (Delaney, 2004), as MoleculeNet has it. It needs
the ``text`` and ``plot`` extras, downloads the models, and takes about a minute on two
cores. The manual does not run it.
"""

import csv
import sys

from transformers import AutoModel, AutoTokenizer

import skrep

with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
names = [row["Compound ID"].strip() for row in rows]
solubility = [float(row["measured log solubility in mols per litre"]) for row in rows]

encoders = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "E5": "intfloat/e5-small-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased",
}
layers = {
    label: skrep.extract_layers(
        AutoModel.from_pretrained(name),
        names,
        tokenizer=AutoTokenizer.from_pretrained(name),
        pooling="mean",
    )
    for label, name in encoders.items()
}
report = skrep.probe_layers(
    layers, {"solubility": solubility}, inputs=names, order=False, random_state=0
)
print(report.selected)
print(f"The words alone score {report.table['input_score'][0]:.3f}.")
report.plot().figure.savefig("encoders.png", dpi=90)
