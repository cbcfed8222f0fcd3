"""Kernels for matmuls, convolutions and attention. Each takes its region's epilogue, whatever that computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stoker.ir.dtypes import FLOATS
from stoker.ir.primitives import Attention, Conv, MatMul
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region
from stoker.targets.cuda.nests import nest_candidates
from stoker.targets.cuda.templates.arithmetic import Arithmetic, arithmetic_for
from stoker.targets.cuda.templates.attention import attention_candidates, suits_template
from stoker.targets.cuda.templates.depthwise import depthwise_candidates, is_depthwise
from stoker.targets.cuda.templates.fused import fused_product
from stoker.targets.cuda.templates.products import Product, conv_products, matmul_product
from stoker.targets.cuda.templates.search import any_size, product_candidates
from stoker.targets.cuda.templates.setting import Setting

ANCHORS = (MatMul, Conv, Attention)


def _arithmetic(region: Region, setting: Setting) -> Arithmetic | None:
    if not isinstance(region.anchor, ANCHORS) or any(0 in x.shape for x in region.operands):
        return None
    arithmetic = arithmetic_for(region.operands[0].dtype, region.operands[1].dtype, setting)
    return arithmetic if arithmetic and arithmetic.accumulator == region.accumulator_dtype else None


def candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    anchor, arithmetic = region.anchor, _arithmetic(region, setting)
    if arithmetic and is_depthwise(region):
        yield from depthwise_candidates(region, setting)
    elif arithmetic and isinstance(anchor, MatMul | Conv):
        if isinstance(anchor, Conv):
            products = list(conv_products(region, anchor, arithmetic))
        else:
            products = [matmul_product(region, arithmetic)]
        for product in products:
            yield from product_candidates(product, setting)
        yield any_size(products[0], setting)
    elif arithmetic and arithmetic.left in FLOATS and suits_template(region):
        yield from attention_candidates(region, arithmetic, setting)
    else:
        yield from nest_candidates(region.nests, setting.hints, setting.gpu)


def plain_product(region: Region, setting: Setting) -> Product | None:
    """The region as one product that reads its operands where they lie."""
    anchor, arithmetic = region.anchor, _arithmetic(region, setting)
    if arithmetic and isinstance(anchor, Conv) and anchor.groups == 1:
        return next(conv_products(region, anchor, arithmetic))
    return matmul_product(region, arithmetic) if arithmetic and isinstance(anchor, MatMul) else None


def joint_candidates(regions: Sequence[Region], setting: Setting) -> Iterator[Candidate]:
    arithmetic = _arithmetic(regions[-1], setting)
    if arithmetic and (product := fused_product(regions, arithmetic)):
        yield from product_candidates(product, setting)
