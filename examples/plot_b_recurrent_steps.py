"""
When does a recurrent network know the frequency?
=================================================

A GRU reads a damped oscillation two values at a time, and is trained to tell its
frequency ω at the end. ``"cell@*"`` names every call of its cell, so the report is a
curve over the steps. The damping γ is never asked for.
"""

import matplotlib.pyplot as plt
import torch

import skrep
from skrep.datasets import make_damped_oscillations


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(2, 24)
        self.head = torch.nn.Linear(24, 1)

    def forward(self, curves):
        state = None
        for values in curves.split(2, dim=1):
            state = self.cell(values, state)
        return self.head(state)[:, 0]


X, y = make_damped_oscillations(3000, n_times=32, random_state=0)
curves = torch.tensor(X, dtype=torch.float32)
frequencies = torch.tensor(y[:, 0] / y[:, 0].mean() - 1, dtype=torch.float32)

torch.manual_seed(0)
model = Recurrent()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for rows in torch.randint(2000, (400, 64)):
    optimizer.zero_grad()
    (model(curves[rows]) - frequencies[rows]).square().mean().backward()
    optimizer.step()


def steps_of(network):
    return skrep.extract_layers(network, X[2000:], layers="cell@*", batch_size=500)


report = skrep.probe_layers(
    steps_of(model),
    {"ω": y[2000:, 0], "γ": y[2000:, 1]},
    random_layers=(
        steps_of(skrep.random_twin(model, random_state=i)) for i in range(5)
    ),
    random_state=0,
)
print(report)
report.plot()
plt.show()

# %%
# Untrained cells also hold the frequency for a few steps, and then lose it as the curve
# dies away. What training adds is to keep it. The damping is read no better than from
# the twins.
