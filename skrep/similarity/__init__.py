"""Did two layers learn the same thing?"""

from ._cca import mean_cca, procrustes_distance, pwcca, svcca
from ._cka import cka_scorer, linear_cka
from ._cka_estimator import LinearCKA
from ._cka_matrix import CKAMatrix, cka_matrix
from ._pairwise import mutual_knn, rbf_cka, rsa
from ._permutation import PermutationResult, cka_permutation_test

__all__ = [
    "CKAMatrix",
    "LinearCKA",
    "PermutationResult",
    "cka_matrix",
    "cka_permutation_test",
    "cka_scorer",
    "linear_cka",
    "mean_cca",
    "mutual_knn",
    "procrustes_distance",
    "pwcca",
    "rbf_cka",
    "rsa",
    "svcca",
]
