"""Checks Metal source without a Metal compiler.

Clang's C++ for OpenCL has the same address spaces. What it lets pass and Metal does not is found
in its syntax tree, or in the kernel's signature.
"""

import graphlib
import json
import re
import subprocess
from collections import namedtuple
from pathlib import Path

from support.compiler import ZIG

Parameter = namedtuple("Parameter", "type name attribute index")

MAX_BUFFERS = 31
POSITIONS = {"threadgroup_position_in_grid", "thread_position_in_threadgroup"}
NEED_ADDRESS_SPACES = {
    "VarDecl",
    "ParmVarDecl",
    "FieldDecl",
    "CXXMethodDecl",
    "CXXConstructorDecl",
    "CStyleCastExpr",
    "CXXReinterpretCastExpr",
}
CLANG = [
    *ZIG,
    *[
        "clang",
        "-x",
        "clcpp",
        "-cl-std=clc++2021",
        "-target",
        "x86_64-linux-gnu",
        "-cl-no-stdinc",
        "-fsyntax-only",
    ],
    *["-Werror", "-Wall", "-Wc++17-extensions", "-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64"],
    *["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=losses", "-"],
    f"-I{Path(__file__).parent / 'metal_types'}",
]


def as_cpp(source, allocator):
    """Without attributes, and with the kernel's threadgroup array from `allocator(count)`."""
    helpers, kernel = source.split("[[kernel]]")
    array = r"threadgroup float (\w+)\[(.*?)\];"
    kernel = re.sub(array, rf"threadgroup float* \1 = {allocator}(\2);", kernel, count=1)
    return helpers + re.sub(r"\[\[.*?\]\]", "", kernel)


def kernel_parameters(source):
    signature = re.search(r"\[\[kernel\]\] void \w+\((.*?)\) \{", source, re.DOTALL)[1]
    pattern = r"\s*(.*?)\s+(\w+)\s*(?:\[\[(\w+)(?:\((\d+)\))?\]\])?\s*"
    return [
        Parameter(*re.fullmatch(pattern, text, re.DOTALL).groups()) for text in signature.split(",")
    ]


def _signature_faults(source):
    parameters = kernel_parameters(source)
    for type, name, attribute, index in parameters:
        if attribute == "buffer" and not re.search(r"\b(device|constant)\b.*[*&]", type):
            yield f"{name} is passed by value or in the wrong address space"
        elif attribute not in POSITIONS | {"buffer"}:
            yield f"{name} has no known attribute"
        elif attribute == "buffer" and int(index) >= MAX_BUFFERS:
            yield f"{name} is past the last buffer index"
    if len({p.type for p in parameters if p.attribute in POSITIONS}) > 1:
        yield "positions mix scalar and vector types"
    bindings = [(p.attribute, p.index) for p in parameters]
    if len(set(bindings)) < len(bindings):
        yield "an index is bound twice"


def _text_faults(source):
    if not source.isascii():
        yield "MLX reads the source as ASCII"
    code = re.sub(r"//.*", "", source)
    if match := re.search(r"\b(double|std|goto|virtual|new|throw)\b|\bif constexpr\b", code):
        yield f"Metal 3.1 lacks {match[0]}"
    if re.search(r"\bthreadgroup\s+[\w:]+\s+\w+\s*[\[;=]", code.split("[[kernel]]")[0]):
        yield "a threadgroup variable is declared outside the kernel"


def _nodes(node, function=None):
    """Each node that stands in the source, and the function that it lies in."""
    if node.get("isImplicit") and node.get("kind", "").endswith("Decl"):
        return
    if node.get("kind") in ("FunctionDecl", "CXXMethodDecl"):
        function = node["id"]
    yield node, function
    for child in node.get("inner", []):
        yield from _nodes(child, function)


def _tree_faults(trees):
    calls = {}
    for node, function in (each for tree in trees for each in _nodes(tree)):
        kind, type = node.get("kind"), node.get("type", {}).get("qualType", "")
        has_no_this = kind == "CXXMethodDecl" and node.get("storageClass") == "static"
        if kind in NEED_ADDRESS_SPACES and "__generic" in type and not has_no_this:
            yield f"{node.get('name', 'a cast')} has no address space: {type}"
        if kind == "LambdaExpr":
            yield "Metal 3.1 lacks lambdas"
        if node.get("castKind") == "FloatingCast" and kind == "ImplicitCastExpr":
            spelled = node["type"].get("desugaredQualType", type)
            if not node.get("isPartOfExplicitCast") and re.search("bf16|bfloat", spelled):
                yield "a conversion to bfloat is implicit"
        if callee := node.get("referencedMemberDecl") or node.get("referencedDecl", {}).get("id"):
            calls.setdefault(function, set()).add(callee)
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        yield "a function is recursive"


def _json_documents(text):
    decoder, position = json.JSONDecoder(), 0
    while (position := text.find("{", position)) >= 0:
        document, position = decoder.raw_decode(text, position)
        yield document


def faults(source):
    found = [*_signature_faults(source), *_text_faults(source)]
    code = as_cpp(source, "threadgroup_floats")
    done = subprocess.run(CLANG, input=code, text=True, capture_output=True)
    if done.returncode:
        return [*found, done.stderr]
    return [*found, *_tree_faults(_json_documents(done.stdout))]
