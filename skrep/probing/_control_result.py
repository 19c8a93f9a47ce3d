"""The result of `ControlTaskProbe.evaluate`."""

from dataclasses import dataclass

from .._evaluation._report import Report


@dataclass(frozen=True, repr=False)
class ControlTaskResult(Report):
    """The scores from `ControlTaskProbe.evaluate`, in the metric of its `scoring`.

    Attributes
    ----------
    control : str
        The control that was used, "shuffle" or "type".
    task_score : float
        The score on the real targets.
    control_score : float
        The mean score on the control targets.
    chance : float
        The best score on the real targets of a guess that does not see the layer.
    selectivity : float
        ``task_score - max(control_score, chance)``.
    ceiling : float
        About what perfect memory would score on the control: a perfect score on the
        rows whose type was seen in training, and the control's chance on the rest.
    control_train_score : float
        The mean control score on the training rows: how much the probe memorises.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skrep import ControlTaskProbe
    >>> X, y = load_diabetes(return_X_y=True)
    >>> probe = ControlTaskProbe(random_state=0).fit(X[:300], y[:300])
    >>> result = probe.evaluate(X[300:], y[300:])
    >>> result.control, result.chance, round(result.selectivity, 1)
    ('shuffle', 0.0, 0.5)
    """

    control: str
    task_score: float
    control_score: float
    chance: float
    selectivity: float
    ceiling: float
    control_train_score: float
