import json
import os
import subprocess
import sys

import pytest

from tests.kernels import cubin
from tests.kernels.compile_kernels import SPLIT_KERNELS, instructions_a_token


@pytest.mark.slow
@pytest.mark.parametrize(
    "capability",
    [
        70,
        75,
        90,
        120,
        *(pytest.param(card, marks=pytest.mark.matrix_only) for card in (80, 86, 89)),
    ],
)
def test_compiles_without_spills(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(capability), "--json"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-3000:]

    variants = [cubin.Usage(**usage) for usage in json.loads(process.stdout)]
    assert len(variants) == 32 + 3 * 9 + 2 * 3 + 2 * 4 + 2 + 1 + 5
    for usage in variants:
        assert usage.spilled_bytes == 0, usage
        assert (usage.dots > 0) == usage.constants.get("DOT", usage.kernel == "dots_kernel"), usage
        assert usage.registers * 32 * usage.warps <= 65536, usage
        assert usage.shared_bytes <= 48 * 1024, usage

    qwen = next(usage for usage in variants if usage.kernel in SPLIT_KERNELS)
    if capability >= 80:
        assert (
            sum("HMMA" in loop or "HGMMA" in loop for loop in qwen.loops) == 2
        )  # the prompt's, and the row's own
    elif capability == 75:
        assert 48 < instructions_a_token(qwen) < 250  # Its products alone take 48.


def test_a_listing_is_read_as_its_innermost_loops():
    listing = """
        /*0000*/                   MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/                   LDG.E.128 R4, [R2] ;
.L_x_1:
        /*0020*/              @!P1 FFMA R0, R4, R5, R0 ;
        /*0030*/               @P0 BRA `(.L_x_1) ;
        /*0040*/               @P2 BRA `(.L_x_0) ;
        /*0050*/                   BRA `(.L_x_2) ;
.L_x_2:
        /*0060*/                   BRA `(.L_x_2);
"""
    assert cubin.read_listing(listing) == (["MOV", "LDG", "FFMA", *["BRA"] * 4], [["FFMA", "BRA"]])
