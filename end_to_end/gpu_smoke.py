"""Smoke test of a GPU: every kernel against the reference, and then a mixture of experts from import to serving.

python -m end_to_end.gpu_smoke [--cpu_devices=2]
"""

from .smoke import Case, main

if __name__ == "__main__":
    main(Case("sft", first_axis="expert", resumed_axis="context", experts=4, triton=True), __doc__)
