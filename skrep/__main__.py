"""``python -m skrep``: the main job, on scikit-learn's digits."""

import argparse
from collections.abc import Sequence

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from .report._audit_model import audit_model


def main(argv: Sequence[str] | None = None) -> None:
    """Train a small network, audit its layers and print the findings."""
    parser = argparse.ArgumentParser(
        prog="python -m skrep",
        description="Train a small MLP on half of scikit-learn's digits, then probe "
        "its layers on the other half against the pixels, untrained twins and "
        "shuffled labels.",
    )
    parser.add_argument(
        "--html",
        metavar="PATH",
        help='also write the audit to PATH as one page; needs pip install ".[plot]"',
    )
    path = parser.parse_args(argv).html

    pixels, digit = load_digits(return_X_y=True)
    X_train, X, y_train, y = train_test_split(
        pixels / 16, digit, test_size=0.5, stratify=digit, random_state=0
    )
    net = MLPClassifier(
        (64, 32, 16), learning_rate_init=0.005, tol=1e-3, random_state=0
    ).fit(X_train, y_train)
    print(
        f"An MLP (64, 32, 16), trained on {len(y_train)} digits and probed on "
        f"{len(y)} others.\n"
    )
    result = audit_model(net, X, {"digit": y}, random_state=0)
    print(result)
    if path is not None:
        try:
            result.to_html(path, title="What a small MLP knows about digits")
        except (ImportError, OSError) as error:
            parser.exit(1, f"Could not write {path}: {error}\n")
        print(f"\nWrote {path}")


if __name__ == "__main__":
    main()
