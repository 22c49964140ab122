import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [70, 75, 80, 86, 89, 90, 120])
def test_compiles_without_spills(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-3000:]

    variants = json.loads(process.stdout)
    assert len(variants) == 32 + 3 * 8
    for name, usage in variants.items():
        assert usage["STACK"] == usage["LOCAL"] == usage["DOTS"] == 0, name
        assert usage["REG"] * 32 * usage["WARPS"] <= 65536, name
        assert usage["SHARED"] <= 48 * 1024, name
