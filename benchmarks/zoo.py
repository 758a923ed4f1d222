"""Make damaged and sound fine-tunes from seeds, and print the verdict that `diff` gives each.

    python -m benchmarks.zoo runs/zoo                  # the kinds that diff was developed on
    python -m benchmarks.zoo runs/zoo --part set-aside
    python -m benchmarks.zoo runs/zoo --size tiny --seed 1

A third of the kinds are set aside by a fixed draw. Change `diff` only by what the others show.
Models are kept in the folder, so a second run only measures.
"""

import argparse
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from random import Random

import transformers

import curlora
from benchmarks import zoo_served, zoo_smollm, zoo_tiny

SIZES = {"tiny": zoo_tiny, "smollm": zoo_smollm, "served": zoo_served}


def set_aside():
    """Return the names of a third of the damaged kinds, and of the sound kinds, of each size."""
    names = set()
    for size, module in SIZES.items():
        for is_damaged in (True, False):
            group = sorted(kind.name for kind in module.KINDS if bool(kind.causes) == is_damaged)
            names.update(Random(size).sample(group, round(len(group) / 3)))
    return names


def made(kind, shop):
    """Make a fine-tune unless it is there. Return a context that yields it, and its base."""
    if isinstance(shop, zoo_served.Workshop):
        return shop.deployed(kind)
    note = shop.root / f"{kind.name}.base.txt"  # written last, so a stopped run makes it again
    if not note.exists():
        kind.make(shop)
        note.write_text(str(shop.base))
    return nullcontext((shop.folder, note.read_text()))


def judge(module, kind, root, seed):
    """Return the status that `diff` gives one kind, its causes, and diff's seconds."""
    shop = module.Workshop(root, kind.name, seed)
    out = root / "diffs" / kind.name
    with made(kind, shop) as (tuned, base):
        if module is zoo_served:  # a server has another port each time
            shutil.rmtree(out, ignore_errors=True)
        started = time.monotonic()
        tasks = [shop.task] if kind.has_task else []
        found = curlora.diff(tuned, base, tasks, out=out, progress=False)
    [model] = found.models
    causes = [*(reason.cause for reason in model.reasons), *(f.code for f in found.findings)]
    return model.status, list(dict.fromkeys(causes)), time.monotonic() - started


def print_totals(title, results):
    damaged = [(kind, status, causes) for kind, status, causes in results if kind.causes]
    sound = [status for kind, status, _ in results if not kind.causes]
    missed = sum(status == "intact" for _, status, _ in damaged)
    named = sum(bool(set(kind.causes) & set(causes)) for kind, _, causes in damaged)
    print(
        f"\n{title}: of {len(damaged)} damaged, {missed} intact and {named} with the cause named; "
        f"of {len(sound)} sound, {sound.count('broken')} broken and {sound.count('intact')} intact."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/zoo"))
    parser.add_argument("--part", choices=["development", "set-aside"], default="development")
    parser.add_argument("--size", choices=list(SIZES), action="append")
    parser.add_argument("--only", nargs="+", metavar="KIND", help="only these kinds of that part")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    results = []
    print("| kind | made | verdict | cause named | reasons | seconds |\n|---|---|---|---|---|---|")
    for size in options.size or SIZES:
        root = options.folder.resolve() / f"{size}-seed{options.seed}"
        for kind in SIZES[size].KINDS:
            is_in_part = (kind.name in set_aside()) == (options.part == "set-aside")
            if not is_in_part or (options.only and kind.name not in options.only):
                continue
            status, causes, seconds = judge(SIZES[size], kind, root, options.seed)
            results.append((kind, status, causes))
            made, named = "sound", ""
            if kind.causes:
                made, named = "damaged", "yes" if set(kind.causes) & set(causes) else "NO"
            cells = [kind.name, made, status, named, ", ".join(causes), f"{seconds:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print_totals(options.part, results)


if __name__ == "__main__":
    main()
