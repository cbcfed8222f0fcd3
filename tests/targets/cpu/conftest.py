import pytest

from stoker.native import host_machine
from stoker.targets.cpu.gemm import arithmetic, inner_product_steps


@pytest.fixture(autouse=True)
def vectors_wider_than_the_host(monkeypatch):
    """LLVM cannot split a vector that passes through assembly. That assembly is empty, and only orders instructions."""
    real = arithmetic.in_order

    def in_order(f, value, *others):
        return value if value.type.bytes > host_machine().vector_bytes else real(f, value, *others)

    for module in (arithmetic, inner_product_steps):
        monkeypatch.setattr(module, "in_order", in_order)
