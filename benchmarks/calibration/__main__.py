"""Prints each published timing beside the model's estimate. It needs Triton, and no GPU."""

import argparse

from benchmarks.calibration import results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit anew; show no held-out result")
    if parser.parse_args().fit:
        print(results.fit())
        return
    for held_out, title in ((False, "Fitted"), (True, "Held out"), (None, "Blackwell")):
        half = results.half(held_out)
        print(title)
        for x in half:
            numbers = f"{x.published:6} {x.estimated():6.0f} {x.unit:8}{x.error():+5.0%}"
            print(f"  {x.series:37}{x.label:27}{numbers}")
        right, pairs = results.ordered_pairs(half)
        errors = results.mean_error(half), results.mean_error(half, own_cards=False)
        print("  Mean error in time: {:.1%}, or {:.1%} with one H100 for all".format(*errors))
        print(f"  In the right order: {right} of {pairs} pairs")


main()
