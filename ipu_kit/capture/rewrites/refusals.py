"""What to write in place of an ATen operator that has neither an entry nor a rewrite."""

from __future__ import annotations

_FIXES = {
    "_linalg_svd linalg_pinv": (
        "It iterates until it converges. For the largest singular value use a few steps of power iteration, "
        "and for the pseudo-inverse of a full-rank A, torch.linalg.solve(A.mT @ A, A.mT)."
    ),
    "_linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals": (
        "It iterates until it converges. For the largest eigenvalue use a few steps of power iteration."
    ),
    "linalg_qr geqrf ormqr linalg_householder_product": (
        "For a full-rank A, R is torch.linalg.cholesky(A.mT @ A).mT, and solve_triangular gives Q."
    ),
    "linalg_lstsq": "For a full-rank A, use torch.linalg.solve(A.mT @ A, A.mT @ B).",
    "linalg_ldl_factor_ex linalg_ldl_solve": "Use torch.linalg.solve or torch.linalg.cholesky.",
    "linalg_matrix_exp": "Sum a few terms of its series for A / 2**k, and square that k times.",
    "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors": (
        "Use torch.histc, or torch.bucketize and scatter_add."
    ),
    "segment_reduce": "Use scatter_reduce, with each row's segment as its index.",
    "fractional_max_pool2d fractional_max_pool3d": "Use adaptive max pooling.",
    "frexp": "The exponent is x.abs().log2().floor() + 1.",
    "nextafter": "Add x.abs() * torch.finfo(x.dtype).eps for a step of about that size.",
}
_BY_OPERATOR = {name: fix for names, fix in _FIXES.items() for name in names.split()}


def way_round(operator: str) -> str:
    fix = _BY_OPERATOR.get(operator, "Express it with other operators.")
    return f"{fix} Or apply it on the host, before or after the model."
