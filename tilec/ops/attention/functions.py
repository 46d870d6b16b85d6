"""`attention` and `varlen_attention`, as users call them. `torch.compile` traces this code."""

import numbers
from sys import modules
from typing import Any

import numpy as np

from tilec.ops import checks, execute
from tilec.ops.operation import apply
from tilec.runtime import TileArgumentError
from tilec.runtime.libraries import are_tensors

HIGHEST_CAP = 1e16  # A score over the cap must stay well within the range of float32.


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool | str = False,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window_size: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    seqused_k: Any = None,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    seed: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    enable_gqa: bool = True,
) -> Any:
    """`softmax(q @ k.mT * scale + attn_mask) @ v`, as torch's `scaled_dot_product_attention`.

    The masks combine, and tiles of scores that they hide are skipped. A query that sees no key
    gives zeros.

    Args:
        q: (..., heads, queries, features), with at most 576 features.
        k: (..., key heads, keys, features). Each head serves a run of consecutive heads of `q`.
            It has the dtype of `q`, or is an 8-bit float.
        v: The same, and it may have other features and another number of heads.
        attn_mask: Broadcasts to (..., heads, queries, keys). It is True where a query sees a key,
            or is a float that is added to the score and has a gradient.
        dropout_p: The chance that a weight is dropped. The others are divided by `1 - dropout_p`.
        is_causal: torch's name for `causal`.
        causal: With True, query i sees keys 0 to i. With "lower_right", the last query sees all
            the keys and each earlier one a key fewer, as new tokens do with a cache. With
            `seqused_k`, True means that too.
        scale: By default `1 / sqrt(features)`.
        window_size: (left, right). A query sees so many keys before its own position, and so many
            after; None or -1 is no limit. The last query is at the last key, unless `causal` puts
            the first at the first.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask is added. It is
            from 1e-16 to 1e16.
        seqused_k: For each member of the batch, how many of its keys are in use. What lies after
            them has no effect, even NaN.
        block_table: (batch, pages of each), which lists the pages of each member of the batch.
            `k` and `v` are then (pages, key heads, keys of a page, features). It needs `seqused_k`.
        k_scale: `k` stands for `k * k_scale`: a number, or an array of one or of one for each head.
        v_scale: The same for `v`. Neither has a gradient.
        seed: For dropout: an integer, an array of one, or a JAX key. By default it is drawn from
            torch's or NumPy's global generator. JAX has none, and needs a seed.
        return_lse: Also return the log of each query's sum of `exp(score)`, with a gradient.
        deterministic: Make the gradients repeat bit for bit, as they also do under
            `torch.use_deterministic_algorithms(True)`. That takes seven products in place of five.
        enable_gqa: It is accepted as in torch, but fewer key heads are always allowed.

    Returns:
        (..., heads, queries, features of `v`); or that and a log-sum-exp in at least float32.

    Example:
        ```python
        from tilec import ops

        q, v = np.zeros((3, 8), np.float32), np.eye(3, dtype=np.float32)
        weights = ops.attention(q, q, v, causal=True, window_size=(1, 0))
        assert weights.tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 0.5, 0.5]]
        ```
    """
    causal = _causal(causal or is_causal)
    scale = None if scale is None else checks.number("scale", scale)
    no_arrays = attn_mask is seqused_k is block_table is k_scale is v_scale is None
    no_flags = not (dropout_p or return_lse or deterministic)
    if no_arrays and no_flags and window_size is None and softcap is None:  # The usual, and quick.
        return apply("attention", (q, k, v), causal=causal, scale=scale)
    options = _options(causal, scale, window_size, softcap, dropout_p, deterministic)
    arrays = q, k, v, attn_mask, _seed(q, seed) if dropout_p else None
    rest = seqused_k, block_table
    return _apply("attention", arrays, (k_scale, v_scale), rest, options, return_lse)


def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seq_q: Any,
    cu_seq_k: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    seqused_k: Any = None,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    seed: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention` within each of several sequences that lie end to end, as torch's `varlen_attn`.

    The lengths may live on the device, and the longest need not be given.

    Args:
        q: (queries, heads, features).
        k: (keys, key heads, features), or with `block_table` (pages, keys of a page, key heads,
            features).
        v: The same, and it may have other features.
        cu_seq_q: Zero, and then the end of each sequence's queries. Queries after the last end are
            padding, and give zeros.
        cu_seq_k: The same for the keys. By default it is `cu_seq_q`. Pages need none.
        causal: A sequence's last query sees all its keys, and each earlier one a key fewer.
        scale: As in `attention`.
        window_size: As in `attention`, with each sequence's last query at its last key.
        softcap: As in `attention`.
        dropout_p: As in `attention`.
        seqused_k: For each sequence, how many of its keys are in use.
        block_table: (sequences, pages of each). It needs `seqused_k`.
        k_scale: As in `attention`.
        v_scale: As in `attention`.
        seed: As in `attention`.
        return_lse: As in `attention`.
        deterministic: As in `attention`.

    Returns:
        (queries, heads, features of `v`); or that and a log-sum-exp of (heads, queries).

    Example:
        ```python
        from tilec import ops

        q, v = np.zeros((3, 1, 8), np.float32), np.float32([2, 4, 9]).reshape(3, 1, 1)
        out = ops.varlen_attention(q, q, v, np.array([0, 2, 3]))
        assert out.ravel().tolist() == [3, 3, 9]
        ```
    """
    if cu_seq_q is None:
        raise TileArgumentError("varlen_attention needs cu_seq_q, not None")
    options = _options(_causal(causal), scale, window_size, softcap, dropout_p, deterministic)
    arrays = q, k, v, None, _seed(q, seed) if dropout_p else None
    rest = seqused_k, block_table, cu_seq_q, cu_seq_k
    return _apply("varlen_attention", arrays, (k_scale, v_scale), rest, options, return_lse)


def _apply(
    name: str, arrays: Any, scales: Any, rest: Any, options: dict[str, Any], return_lse: bool
) -> Any:
    """A scale that is a number becomes an option."""
    for label, scale in zip(("k_scale", "v_scale"), scales, strict=True):
        if isinstance(scale, numbers.Real):
            options[f"{label}_number"] = checks.number(label, scale)
    arrays = *arrays, *(None if isinstance(x, numbers.Real) else x for x in scales), *rest
    if return_lse:
        return apply(f"{name}_with_lse", arrays, **options, lse=True)
    return apply(name, arrays, **options)


def _causal(causal: Any) -> bool | str:
    if not isinstance(causal, str):
        return bool(causal)
    if causal != "lower_right":
        raise TileArgumentError(f"causal must be True, False or 'lower_right', not {causal!r}")
    return causal


def _options(
    causal: Any, scale: Any, window: Any, softcap: Any, dropout_p: Any, deterministic: Any
) -> dict[str, Any]:
    options = {
        "causal": causal,
        "scale": None if scale is None else checks.number("scale", scale),
        "dropout_p": checks.fraction("dropout_p", dropout_p),
        "repeats": bool(deterministic),
    }
    if softcap is not None:
        options["softcap"] = checks.number("softcap", softcap)
        if not 1 / HIGHEST_CAP <= options["softcap"] <= HIGHEST_CAP:
            limits = f"from {1 / HIGHEST_CAP} to {HIGHEST_CAP}"
            raise TileArgumentError(f"softcap must be None or {limits}, not {softcap}")
    if window is None:
        return options
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TileArgumentError(f"window_size must be a pair, (left, right), not {window!r}")
    sides = [-1 if x is None else checks.integer("window_size", x, least=-1) for x in window]
    return options | {"window": tuple(sides)}


def _seed(q: Any, seed: Any) -> Any:
    """As an array beside `q`, so that a new one needs no new plan, and CUDA graphs can draw it."""
    if isinstance(seed, numbers.Number):
        seed = checks.integer("seed", seed, least=0) % 2**63
    if are_tensors([q]):
        torch = modules["torch"]
        if seed is None:
            return torch.randint(2**62, (1,), device=q.device)
        return q.new_full((1,), seed, dtype=torch.int64) if isinstance(seed, int) else seed
    is_jax = execute.library_of([q]).name == "JAX"
    if seed is None:
        if is_jax:
            hint = "pass seed=, with a key from jax.random"
            raise TileArgumentError(
                "JAX has no global generator, so dropout needs a seed", hint=hint
            )
        return np.random.randint(2**62, size=1, dtype=np.int64)
    if isinstance(seed, int):
        words = np.array([seed % 2**32, seed >> 32], np.uint32)
        return modules["jax"].numpy.asarray(words) if is_jax else words
    if is_jax and modules["jax"].dtypes.issubdtype(seed.dtype, modules["jax"].dtypes.prng_key):
        return modules["jax"].random.key_data(seed)
    return seed
