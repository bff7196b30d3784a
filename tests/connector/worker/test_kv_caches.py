"""Every cache that vLLM's own backends describe, allocated by vLLM, goes out and comes back.

The backends' device libraries are faked, since only their descriptions of a page are read.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.engine import core
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from tests.sim.engine import Shape, make_config
from tests.sim.versions import MINOR, Cache
from ucm.connector.compat import backend_of
from ucm.connector.layout.groups import Unsupported
from ucm.connector.layout.parts import Part
from ucm.connector.metadata import Move
from ucm.connector.worker.kv_caches import PLAIN_BACKENDS, KVCaches, Rank
from ucm.kernels.device import transfers_for
from ucm.kernels.layout import CacheSlice

BLOCK, BLOCKS = 128, 6
LAYERS = ["layers.0.attn", "layers.1.attn"]
NO_CACHE = {"TORCH_SDPA", "NO_ATTENTION", "CUSTOM"}
# Those that only a model's own layer gives a cache.
BACKENDS = [
    each
    for each in AttentionBackendEnum
    if each.name not in NO_CACHE and ".models." not in each.value
]


def fake_card():
    card = SimpleNamespace(gcnArchName="gfx942")
    return patch("torch.cuda.get_device_properties", lambda _: card)


def import_with_fake_device_libraries(entry):
    faked = []
    try:
        for _ in range(30):
            try:
                # These are used on import.
                with patch("torch.empty"), patch("vllm.triton_utils.tl"), fake_card():
                    return entry.get_class()
            except ImportError as error:
                name = error.name or "vllm.vllm_flash_attn"
                sys.modules[name] = MagicMock(__path__=[], __spec__=MagicMock())
                faked.append(name)
        return entry.get_class()
    finally:
        for name in faked:
            sys.modules.pop(name, None)


def spec_of(backend, config, dtype):
    """As the layer would ask for it, and as the backend then packs it."""
    layer = SimpleNamespace(
        attn_type=AttentionType.DECODER,
        sliding_window=None,
        indexer=None,
        impl=SimpleNamespace(get_fp8_ds_mla_row_bytes=lambda: 656),
        topk_buffer_width=None,
        non_causal_multi_token_decode=False,
        kv_cache_dtype=dtype,
        kv_cache_torch_dtype=kv_cache_dtype_str_to_dtype(dtype, config.model_config),
        num_kv_heads=2,
        head_size=576 if backend.is_mla() else 128,
        head_size_v=128,
    )
    kind = MLAAttention if backend.is_mla() else Attention
    if MINOR >= 35:
        return backend.customize_spec(kind.get_kv_cache_config(layer, config).spec)
    return backend.customize_spec(kind.get_kv_cache_spec(layer, config))


def allocate(config, backend, specs, layout, kernel_block):
    config.cache_config.kv_cache_layout = layout.name
    module = SimpleNamespace(get_attn_backend=lambda: backend)
    config.compilation_config.static_forward_context.update(dict.fromkeys(specs, module))
    declared = {name: Cache(spec).declared() for name, spec in specs.items()}
    groups = [core.get_global_kv_cache_groups(config, [declared])] if MINOR >= 35 else []
    if MINOR >= 36:
        _, (cache_config,) = core.plan_kv_cache(config, [declared], [1 << 30], *groups)
    else:
        (cache_config,) = core.get_kv_cache_configs(config, [declared], [1 << 30], *groups)
    return cache_config, allocate_kv_cache(cache_config, "cpu", layout, [kernel_block])


def round_trip(config, cache_config, tensors):
    """Blocks 4 and 1 go through a chunk into 2 and 5, and no other byte changes."""
    caches = KVCaches(config, cache_config, tensors, Rank(0, 1))
    (group,) = caches.shapes
    whole = torch.empty(0, dtype=torch.uint8).set_(tensors[LAYERS[0]].untyped_storage())
    whole.view(torch.int32).random_()
    before = whole.clone()
    for tensor in tensors.values():
        pages = tensor.view(torch.uint8).unflatten(0, (BLOCKS, -1))
        pages[[2, 5]] = pages[[4, 1]]
    expected = whole.clone()
    whole.copy_(before)

    columns = Part.whole(group).columns(group)
    planes, rows = (
        caches.planes(0, columns, dict.fromkeys(caches.heads, (0, 1))),
        group.rows(2 * BLOCK),
    )
    pool, transfers = (
        torch.empty(rows * group.row_bytes, dtype=torch.uint8),
        transfers_for(whole.device),
    )
    sources, targets = (planes.runs([Move(0, 0, rows, 0, rows, ids)]) for ids in ([4, 1], [2, 5]))
    transfers.save([CacheSlice(planes.save, sources)], pool).result()
    transfers.load([CacheSlice(planes.load, targets)], pool).result()
    assert torch.equal(whole, expected) and not torch.equal(whole, before)
    return group


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = make_config(Shape(block=BLOCK, blocks=BLOCKS), tmp_path_factory.mktemp("layouts"), {})
    with set_current_vllm_config(config):
        yield config


@pytest.mark.parametrize("entry", BACKENDS, ids=lambda entry: entry.name)
def test_every_page_that_a_backend_describes_moves_whole(config, entry):
    backend, moved = import_with_fake_device_libraries(entry), {}
    for dtype in backend.supported_kv_cache_dtypes:
        config.cache_config.cache_dtype = dtype
        spec = spec_of(backend, config, dtype)
        for layout, kernel_block in product(KVCacheLayout, [BLOCK, BLOCK // 4]):
            tensors = None
            with suppress(ValueError):  # vLLM cannot split the blocks of this layout.
                specs = dict.fromkeys(LAYERS, spec)
                cache_config, tensors = allocate(config, backend, specs, layout, kernel_block)
            if tensors:
                group = moved[dtype, layout, kernel_block] = round_trip(
                    config, cache_config, tensors
                )
                # Scales live in the page, so they travel with it.
                assert group.row_bytes * group.block_rows == 2 * spec.unpadded_page_size_bytes
    assert len(moved) >= 8 * len(backend.supported_kv_cache_dtypes)
    name = backend_of(config, LAYERS[0]).name
    if "auto" in backend.supported_kv_cache_dtypes and name in PLAIN_BACKENDS:
        groups = [group for (dtype, *_), group in moved.items() if dtype == "auto"]
        assert len({group.identity() for group in groups}) == 1 and groups[0].plain


def test_every_backend_that_ucm_calls_plain_exists():
    names = {import_with_fake_device_libraries(entry).get_name() for entry in BACKENDS}
    assert not PLAIN_BACKENDS - names


@pytest.fixture
def flash(config):
    config.cache_config.cache_dtype = "auto"
    return import_with_fake_device_libraries(AttentionBackendEnum.FLASH_ATTN)


@pytest.mark.parametrize("name", ["TRITON_ATTN", "TRITON_MLA", "ROCM_AITER_FA"])
@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_the_platforms_fp8_format_is_in_the_identity_of_a_cache_of_bytes(config, name, dtype):
    backend = import_with_fake_device_libraries(AttentionBackendEnum[name])
    config.cache_config.cache_dtype = dtype
    specs = dict.fromkeys(LAYERS, spec_of(backend, config, dtype))
    cache = allocate(config, backend, specs, KVCacheLayout.LBNHC, BLOCK)
    usual = round_trip(config, *cache)
    with patch.object(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz):  # A fake MI300
        fnuz = round_trip(config, *cache)
    assert (usual.identity() == fnuz.identity()) == (dtype == "auto")
    assert usual.layers[0].dtype == {"auto": "torch.float16", "fp8": "torch.uint8"}[dtype]


def test_the_padding_of_a_page_is_not_stored(config, flash):
    spec = spec_of(flash, config, "auto")
    padded = dict.fromkeys(LAYERS, replace(spec, page_size_padded=spec.page_size_bytes + 4096))
    group = round_trip(config, *allocate(config, flash, padded, KVCacheLayout.LBNHC, BLOCK))
    assert group.row_bytes * BLOCK == 2 * spec.page_size_bytes


def test_a_layer_that_shares_anothers_cache_is_stored_once(config, flash):
    specs = dict.fromkeys(LAYERS, spec_of(flash, config, "auto"))
    cache_config, tensors = allocate(config, flash, specs, KVCacheLayout.LBNHC, BLOCK)
    cache_config.kv_cache_groups[0].layer_names.append("layers.2.attn")
    tensors["layers.2.attn"] = tensors[LAYERS[1]]
    assert [layer.name for layer in round_trip(config, cache_config, tensors).layers] == LAYERS


@pytest.mark.parametrize("change", [torch.flatten, lambda t: t.transpose(1, 2), lambda t: [t, 1]])
def test_a_tensor_that_differs_from_its_spec_is_refused(config, flash, change):
    specs = dict.fromkeys(LAYERS, spec_of(flash, config, "auto"))
    cache_config, tensors = allocate(config, flash, specs, KVCacheLayout.LBNHC, BLOCK)
    tensors[LAYERS[1]] = change(tensors[LAYERS[1]])
    with pytest.raises(Unsupported, match=LAYERS[1]):
        KVCaches(config, cache_config, tensors, Rank(0, 1))
