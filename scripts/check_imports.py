"""Fails if the files of src/, or its top-level modules, import each other in a cycle.

A file imports another if its code names an item that the other defines. Re-exports are followed to
the defining file, and are not imports themselves. Tests are left out, since they may use anything.

Arguments name folders of src/ within which cycles are tolerated.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# A path of names from the crate's root, such as ("plan", "choice").
Names = tuple[str, ...]

SOURCES = Path(__file__).resolve().parent.parent / "src"
COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\buse ([^;]+);")
# A path that is not the tail of a longer one, and not a field or a method.
PATH = re.compile(r"(?<![\w.])(?<!::)[A-Za-z_]\w*(?:::\w+)*")


@dataclass
class Module:
    file: str
    # The path behind each name that a `use` brings into scope.
    uses: dict[str, Names]
    # Every path in the rest of the code.
    mentions: set[Names]


def expand(tree: str) -> Iterator[tuple[str, Names]]:
    """Yields each name that a `use` tree like `a::{b, c::{self, d as e}}` binds, and its path."""
    prefixes: list[Names] = [()]
    for path, alias, delimiter in re.findall(r"([\w:*]*)(?: as (\w+))?\s*([{},]|$)", tree):
        names = prefixes[-1] + tuple(name for name in path.split("::") if name)
        if delimiter == "{":
            prefixes.append(names)
        elif path:
            names = names[:-1] if path == "self" else names
            yield alias or names[-1], names
        if delimiter == "}":
            prefixes.pop()


def read_crate(root: Path, files: list[Path]) -> dict[Names, Module]:
    modules = {}
    for file in files:
        if file.stem.endswith("tests"):
            continue
        code = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
        # An inline module counts as part of its file, which is what its `super` names.
        code = INLINE_MODULE.sub(lambda body: re.sub(r"(?<!::)\bsuper::", "self::", body[0]), code)
        bindings = (binding for tree in USE.findall(code) for binding in expand(tree))
        uses = {bound: path for bound, path in bindings if path != ("self", bound)}
        mentions = {
            tuple(path.split("::"))
            for path in PATH.findall(re.sub(r"\bmod \w+;", "", USE.sub("", code)))
        }
        # A private `use` counts even if its name never appears again, as a trait's does not.
        private = re.findall(r"^\s*use ([^;]+);", code, re.MULTILINE)
        mentions |= {path for tree in private for _, path in expand(tree)}
        parts = file.relative_to(root).with_suffix("").parts
        name = parts[:-1] if file.stem in ("mod", "lib", "main") else parts
        modules[name] = Module(str(file.relative_to(SOURCES)), uses, mentions)
    return modules


def definer(modules: dict[Names, Module], scope: Names, path: Names) -> Names | None:
    """The module that defines the item `path` in `scope`; None for a module or a foreign item."""
    if not path:
        return None
    first, rest = path[0], path[1:]
    keywords = {"crate": (), "super": scope[:-1], "self": scope}
    if first in keywords:
        return definer(modules, keywords[first], rest)
    if rest and (*scope, first) in modules:
        return definer(modules, (*scope, first), rest)
    target = modules[scope].uses.get(first)
    if target is None:
        return None if (*scope, first) in modules else scope
    is_local = target[0] in keywords or (*scope, target[0]) in modules
    return definer(modules, scope, target + rest) if is_local else None


def cycles(imports: dict[str, set[str]]) -> Iterator[list[str]]:
    """Yields one cycle after another, dropping an import of each so that the next can be found."""
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            imports[cycle[0]].remove(cycle[1])
            yield cycle


def crate_cycles(modules: dict[Names, Module]) -> Iterator[list[str]]:
    files: dict[str, set[str]] = {}
    folders: dict[str, set[str]] = {}
    for name, module in modules.items():
        for other in {definer(modules, name, path) for path in module.mentions} - {name}:
            if other is None:
                continue
            files.setdefault(module.file, set()).add(modules[other].file)
            if name and other and name[0] != other[0]:
                folders.setdefault(name[0], set()).add(other[0])
    yield from cycles(files)
    yield from cycles(folders)


def is_within(cycle: list[str], folder: str) -> bool:
    return all(file.startswith(folder) for file in cycle)


def main() -> int:
    command = SOURCES / "bin" / "qfuse"
    library = [file for file in sorted(SOURCES.rglob("*.rs")) if command not in file.parents]
    crates = [read_crate(SOURCES, library), read_crate(command, sorted(command.rglob("*.rs")))]
    found = [cycle for modules in crates for cycle in crate_cycles(modules)]
    tolerated = [f"{folder}/" for folder in sys.argv[1:]]
    found = [cycle for cycle in found if not any(is_within(cycle, each) for each in tolerated)]
    for cycle in found:
        print("import cycle:", " -> ".join(cycle))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
