"""Lists what programs and stored files depend on, as the compiler and the linker see it, and compares it with the record.

Each fact is a line of its own, so an addition changes no other line.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

LIBRARIES = "src/libkvside.so.0", "src/device/libkvside-device.so.0"
# The headers that describe files, each with the names in it that those depend on.
FORMATS = {
    "src/shm/format.h": r"",
    "src/shm/index.h": r"^(?!.*::kGroup$)",
    "src/sidecar/*/format.h": r"^(?!.*::(Entries|FileName|PackIndex|Kind)\b)",
    "src/sidecar/store/tenants.h": r"::(Priority|Term)\b",
}
NOTES = "src/sidecar/handoff/notes.cpp"
ROOM_FOR_FIELDS = re.compile(r"\.(spare|unused)$")
HEADING = "# The C ABI and the stored formats. tools/abi writes this file, and holds the code against it.\n"
COMPOUNDS = {"DW_TAG_structure_type": "struct", "DW_TAG_union_type": "union"}


def run(*words):
    done = subprocess.run(words, input="", text=True, stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(f"tools/abi: {words[0]} failed")
    return done.stdout


def attribute(die, name, default=None):
    value = die.attributes[f"DW_AT_{name}"].value if f"DW_AT_{name}" in die.attributes else default
    return value.decode() if isinstance(value, bytes) else value


def fields_of(die):
    """Each field's name, and its type and place."""
    for field in die.iter_children():
        if field.tag == "DW_TAG_member" and not attribute(field, "declaration"):
            bits = "".join(f", {each} {attribute(field, each)}" for each in ("bit_size", "bit_offset"))
            place = f"{attribute(field, 'data_member_location', 0)}{bits if attribute(field, 'bit_size') else ''}"
            yield attribute(field, "name", f"(at {place})"), f"{type_of(field)} at {place}"


def type_of(die):
    if "DW_AT_type" not in die.attributes:
        return "void"
    kind = die.get_DIE_from_attribute("DW_AT_type")
    match kind.tag:
        case "DW_TAG_pointer_type":
            return type_of(kind) + "*"
        case "DW_TAG_const_type" | "DW_TAG_volatile_type" | "DW_TAG_restrict_type":
            return f"{type_of(kind)} {kind.tag.split('_')[2]}"
        case "DW_TAG_array_type":
            sizes = (attribute(each, "upper_bound", -1) + 1 for each in kind.iter_children())
            return type_of(kind) + "".join(f"[{size}]" for size in sizes)
        case "DW_TAG_subroutine_type":
            return f"{type_of(kind)}({', '.join(map(type_of, kind.iter_children()))})"
    return attribute(kind, "name") or "{" + "; ".join(value for _, value in fields_of(kind)) + "}"


def facts_of(die, scope):
    name = scope + attribute(die, "name", "")
    if die.tag in COMPOUNDS and name != scope and (fields := dict(fields_of(die))):
        grows = next(iter(fields)) == "struct_size"
        yield f"{COMPOUNDS[die.tag]} {name}", "grows at its end" if grows else f"{attribute(die, 'byte_size')} bytes"
        yield from ((f"field {name}.{field}", value) for field, value in fields.items())
    elif die.tag == "DW_TAG_enumeration_type" and name != scope:
        yield f"enum {name}", f"{attribute(die, 'byte_size')} bytes"
    elif die.tag == "DW_TAG_typedef" and type_of(die) != name:
        yield f"typedef {name}", type_of(die)
    elif (value := attribute(die, "const_value")) is not None:
        yield f"constant {name}", str(bytes(value) if isinstance(value, list) else value)
    if die.tag in (*COMPOUNDS, "DW_TAG_class_type", "DW_TAG_enumeration_type"):
        for child in die.iter_children():
            yield from facts_of(child, name + "::")


def declarations(compiler, headers, scratch):
    """The types and constants of these headers, from the debug information of a file that includes them."""
    keep_all = "-gdwarf-4", "-fno-eliminate-unused-debug-types", "-fno-eliminate-unused-debug-symbols"
    run(*compiler, *keep_all, "-c", "-o", scratch / "types.o", "-")
    # Linking applies the relocations, on which elftools would spend most of its time.
    run("ld", "--unresolved-symbols=ignore-all", "--entry=0", "-o", scratch / "types", scratch / "types.o")
    with open(scratch / "types", "rb") as file:
        dwarf = ELFFile(file).get_dwarf_info()
        unit = next(dwarf.iter_CUs())
        table = dwarf.line_program_for_CU(unit)
        folders = [b"", *table["include_directory"]]
        paths = [None, *(Path(folders[each.dir_index].decode(), each.name.decode()) for each in table["file_entry"])]

        def walk(parent, scope):
            for die in parent.iter_children():
                if die.tag == "DW_TAG_namespace" and (scope + attribute(die, "name", "")).startswith("kvside"):
                    yield from walk(die, f"{scope}{attribute(die, 'name')}::")
                elif (path := paths[attribute(die, "decl_file", 0)]) in headers:
                    yield from (fact for fact in facts_of(die, scope) if re.search(headers[path], fact[0]))

        yield from walk(unit.get_top_DIE(), "")


def current_facts(root, build, scratch):
    def compiler(headers, *words):
        return *words, f"-I{root}/include", f"-I{root}/src", *(f"-include{header}" for header in headers)

    headers = dict.fromkeys(sorted(root.glob("include/*.h")), "")
    formats = {path: names for pattern, names in FORMATS.items() for path in root.glob(pattern)}
    c = compiler(headers, "gcc", "-xc", "-std=c99")
    yield from declarations(c, headers, scratch)
    yield from declarations(compiler(formats, "g++", "-xc++", "-std=c++20"), formats, scratch)
    for name, value in re.findall(r"#define (KVS_(?!API\b)\w+) ?(.*)", run(*c, "-dM", "-E", "-")):
        yield f"macro {name}", value or "(empty)"
    run(*c, "-aux-info", scratch / "functions", "-fsyntax-only", "-")
    for result, name, parameters in re.findall(r"extern (.*?) ?(kvs_\w+) (\(.*);", (scratch / "functions").read_text()):
        yield f"function {name}", f"{result} {parameters}"
    for library in LIBRARIES:
        (soname,) = re.findall(r"SONAME +(\S+)", run("objdump", "--private-headers", build / library))
        for name in run("nm", "--dynamic", "--defined-only", "--just-symbols", build / library).split():
            yield f"symbol {name}", soname
    # A note is a msgpack array of these fields.
    for name, fields in re.findall(r"note_fields\((\w+)& note\) {[^(]*\(([^)]*)\)", (root / NOTES).read_text()):
        for place, field in enumerate(re.findall(r"note\.(\w+)", fields)):
            yield f"note {name}.{field}", f"item {place}"


def mismatches(facts):
    """Functions that a program could compile against but not link, or the reverse."""
    declared, exported = (
        {name.split()[1] for name in facts if name.startswith(kind)} for kind in ("function ", "symbol ")
    )
    yield from (f"{name} is declared, but no library exports it" for name in sorted(declared - exported))
    yield from (f"{name} is exported, but no header declares it" for name in sorted(exported - declared))


def main():
    parser = argparse.ArgumentParser("tools/abi")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help=argparse.SUPPRESS)
    parser.add_argument("--update", action="store_true", help="add what is new to the record, unless there is a break")
    parser.add_argument("--break", action="store_true", dest="may_break", help="rewrite the record in any case")
    options = parser.parse_args()
    record = options.root / "tests/abi/record.txt"
    was = dict(line.split(" = ", 1) for line in record.read_text().splitlines() if " = " in line)
    with tempfile.TemporaryDirectory() as scratch:
        facts = current_facts(options.root.resolve(), options.build, Path(scratch))
        now = {name: value for name, value in facts if not ROOM_FOR_FIELDS.search(name)}

    broken = [f"{name} was {old}, and is {now.get(name, 'gone')}" for name, old in was.items() if now.get(name) != old]
    added = [name for name in now if name not in was]
    failures = list(mismatches(now))
    if broken and not options.may_break:
        failures += [*broken, "This breaks programs that were built, or files that were stored, before it."]
    if failures:
        sys.exit("\n".join(failures))
    if options.update or options.may_break:
        record.write_text(HEADING + "".join(f"{name} = {value}\n" for name, value in sorted(now.items())))
    elif added:
        print(*(f"{name} is new" for name in added), "To hold later changes to that too: tools/abi --update", sep="\n")
    print(f"abi: {len(now)} facts, {len(added)} new, {len(broken)} changed or gone")


if __name__ == "__main__":
    main()
