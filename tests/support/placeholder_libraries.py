"""Lets NVIDIA's and onnxruntime's real binaries load, to be asked what they offer, without the libraries they link."""

import re
import shutil
import subprocess
from collections import defaultdict

import pytest


def write_placeholders(folder, binaries):
    """For each NVIDIA library that `binaries` need, one whose functions do nothing. Nothing can be run with them."""
    if not all(map(shutil.which, ["gcc", "nm", "readelf"])):
        pytest.skip("needs gcc and binutils")
    functions = defaultdict(set)
    for binary in binaries:
        listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", binary], text=True)
        symbols = [line.split()[1].partition("@") for line in listing.splitlines() if line.split()[0] == "U"]
        header = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
        for library in re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", header):
            functions[library] |= {
                name
                for name, _, owner in symbols
                if owner == library or not (owner or re.match("_?Py|Provider_", name))
            }
    folder.mkdir(exist_ok=True)
    for library, names in functions.items():
        source = "".join(f"long {name}(void) {{ return 0; }}\n" for name in names)
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / library]
        subprocess.run([*command, f"-Wl,-soname,{library},--default-symver"], input=source, text=True, check=True)
    return folder
