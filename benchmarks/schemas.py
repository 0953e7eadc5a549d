"""How many real schemas are accepted strictly, and whether their grammars are sound.

python benchmarks/schemas.py FOLDER [--count 500] [--seed 1] [--even] [--held-out] [--restore]

FOLDER is `maskbench/data` from github.com/guidance-ai/jsonschemabench. Each file has a schema, and valid and invalid
instances. The `jsonschema` library judges random walks through each grammar's masks. No model is needed.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from runtime_host.chat import RequestError
from runtime_host.chat.schemas import json_rule

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.grammars import judge, matcher_for, random_walks, validator_for


def draw(folder: Path, count: int, seed: int, even: bool, excluded: set[str]) -> list[Path]:
    files = sorted(file for file in folder.glob("*.json") if file.name not in excluded)
    random.Random(seed).shuffle(files)
    if not even:
        return files[:count]
    subsets = defaultdict(list)
    for file in files:
        subsets[subset_of(file)].append(file)
    return [file for subset in subsets.values() for file in subset[: count // len(subsets)]]


def subset_of(file: Path) -> str:
    return file.name.partition("---")[0] if "---" in file.name else file.name.partition("_")[0]


def measure(file: Path, walk_count: int, restore: bool) -> Counter[str]:
    text = file.read_text()
    case = json.loads(re.sub(r'"_(uniqueItems|format)":', r'"\1":', text) if restore else text)
    counts = Counter(schemas=1)
    try:
        rule = json_rule(case["schema"], True, "schema")
    except RequestError as error:
        keyword = re.search(r'"([$\w]+)" at #', str(error))
        print(f"{file.name}: {error!s:.300}")
        return counts + Counter([f"refused for {keyword[1] if keyword else 'size'}"])
    counts["accepted"] += 1
    accepts = judge(rule)
    for test in case.get("tests", []):
        kind = "valid" if test["valid"] else "invalid"
        counts[f"{kind} instances"] += 1
        counts[f"{kind} instances allowed"] += (allowed := accepts(json.dumps(test["data"], ensure_ascii=False)))
        if allowed != test["valid"]:
            print(f"{file.name}: {'allows an invalid' if allowed else 'excludes a valid'} instance")
    validator = validator_for(case["schema"])
    for walk in random_walks(matcher_for(rule), walk_count):
        try:
            problem = "the matcher failed" if walk is None else next(validator.iter_errors(json.loads(walk)), None)
        except Exception as error:  # The library cannot read every schema, such as one with \p{L} in a pattern.
            print(f"{file.name}: not judged: {error!r:.100}")
            counts["walks not judged"] += 1
            continue
        counts["walks"] += 1
        if problem:
            counts["walks that fail"] += 1
            print(f"{file.name}: a walk fails: {getattr(problem, 'message', problem)[-300:]!r}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--walks", type=int, default=5, help="for each schema")
    parser.add_argument("--even", action="store_true", help="draw as many from each subset")
    parser.add_argument("--held-out", action="store_true", help="leave out both draws of each lower seed")
    parser.add_argument("--restore", action="store_true", help="undo the renaming of uniqueItems and format")
    options = parser.parse_args()
    excluded: set[str] = set()
    for seed in range(options.seed if options.held_out else 0):
        excluded |= {file.name for even in (False, True) for file in draw(options.folder, 500, seed, even, excluded)}
    subsets: dict[str, Counter[str]] = defaultdict(Counter)
    for file in draw(options.folder, options.count, options.seed, options.even, excluded):
        subsets[subset_of(file)].update(measure(file, options.walks, options.restore))
    print()
    for name, counts in sorted(subsets.items()):
        print(f"{name}: {counts['accepted']} of {counts['schemas']} accepted")
    for name, count in sorted(sum(subsets.values(), Counter()).items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
