"""Stand-ins in torch for those of vLLM's CUDA ops that the tests' models call.

Each has the op's name, and takes its arguments by their names. Tensors are on the CPU.
"""

import torch
from torch.nn import functional

FP8 = torch.float8_e4m3fn

# Norms, activations and positions.


def rms_norm(result, input, weight, epsilon):
    normed = functional.rms_norm(input.float(), input.shape[-1:], eps=epsilon)
    result.copy_(normed if weight is None else normed * weight)


def fused_add_rms_norm(input, residual, weight, epsilon):
    residual += input
    rms_norm(input, residual, weight, epsilon)


def silu_and_mul(result, input):
    half = result.shape[-1]
    result.copy_(functional.silu(input[..., :half]) * input[..., half:])


def gelu_tanh_and_mul(out, input):
    half = out.shape[-1]
    out.copy_(functional.gelu(input[..., :half], approximate="tanh") * input[..., half:])


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, **_):
    """Each pair of numbers is turned as one complex number."""
    pairs = cos_sin_cache.shape[1] // 2
    angles = cos_sin_cache[positions].float()[:, None]
    turn = torch.complex(angles[..., :pairs], angles[..., pairs:])
    for tensor in (query, key) if key is not None else (query,):
        rotated = tensor.view(len(positions), -1, head_size)[..., : 2 * pairs]
        real, imaginary = (
            rotated.chunk(2, -1) if is_neox else (rotated[..., ::2], rotated[..., 1::2])
        )
        turned = torch.complex(real.float(), imaginary.float()) * turn
        real.copy_(turned.real)
        imaginary.copy_(turned.imag)


def static_scaled_fp8_quant(result, input, scale, **_):
    result.copy_((input.float() / scale.flatten()[0]).clamp(-448, 448))


# The KV cache.


def reshape_and_cache_flash(
    key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale, **_
):
    _write(key_cache, slot_mapping, key, k_scale)
    _write(value_cache, slot_mapping, value, v_scale)


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, scale, **_):
    _write(kv_cache, slot_mapping, torch.cat([kv_c, k_pe], -1), scale)


def gather_and_maybe_dequant_cache(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    for request, (start, stop) in enumerate(_spans(cu_seq_lens)):
        skipped = 0 if seq_starts is None else int(seq_starts[request])
        dst[start:stop] = _read(src_cache, block_table[request], skipped + stop - start)[skipped:]


def _write(cache, slot_mapping, rows, scale):
    if cache.element_size() == 1:
        rows = (rows.float() / scale.flatten()[0]).clamp(-448, 448).to(FP8).view(torch.uint8)
        cache = cache.view(torch.uint8)
    tokens = (slot_mapping >= 0).nonzero().flatten()  # Padding has the slot -1.
    slots, block_size = slot_mapping[tokens], cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[tokens]


def _read(cache, blocks, length):
    positions, block_size = torch.arange(length), cache.shape[1]
    where = blocks[positions // block_size].long(), positions % block_size
    if cache.element_size() == 1:
        return cache.view(torch.uint8)[where].view(FP8).float()
    return cache[where].float()


def _spans(cumulative):
    return torch.stack([cumulative[:-1], cumulative[1:]], 1).tolist()


# Attention.


def get_scheduler_metadata(**_):
    return torch.zeros(1, dtype=torch.int32)


def fwd(q, k, v, q_v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, **options):
    """FlashAttention 3, one request at a time, with scales of 1 for fp8."""
    if out is None:
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
    log_sums = torch.full((q.shape[1], len(q)), -torch.inf)
    for request, (start, stop) in enumerate(_spans(cu_seqlens_q)):
        if page_table is None:
            keys, values = (each[slice(*_spans(cu_seqlens_k)[request])].float() for each in (k, v))
        else:
            keys, values = (_read(c, page_table[request], int(seqused_k[request])) for c in (k, v))
        if stop == start or not len(keys):
            continue
        queries = q[start:stop].float()
        if q_v is not None:  # In MLA, the values are a part of the keys.
            queries = torch.cat([queries, q_v[start:stop].float()], -1)
            keys = torch.cat([keys, values], -1)
        out[start:stop], log_sums[:, start:stop] = _attend(queries, keys, values, **options)
    return [out, log_sums, torch.zeros(0), torch.zeros(0)]


def _attend(queries, keys, values, softmax_scale, is_causal, window_size_left, softcap, **_):
    repeats = queries.shape[1] // keys.shape[1]
    keys, values = (each.repeat_interleave(repeats, 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    age = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    if is_causal:
        scores.masked_fill_(age < 0, -torch.inf)
    if window_size_left >= 0:
        scores.masked_fill_(age > window_size_left, -torch.inf)
        # Blocks before the window may hold anything, and 0 times NaN is NaN.
        values = values.masked_fill((age > window_size_left).all(0)[:, None, None], 0)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def merge_attn_states(
    output, output_lse, prefix_output, prefix_lse, suffix_output, suffix_lse, **_
):
    log_sums = torch.stack([prefix_lse, suffix_lse])
    weights = log_sums.softmax(0).transpose(1, 2)[..., None]
    output.copy_((torch.stack([prefix_output, suffix_output]).nan_to_num() * weights).sum(0))
    if output_lse is not None:
        output_lse.copy_(log_sums.logsumexp(0))
