"""A checkpoint's licence travels with its bundle."""

import json
import shutil

import pytest

from foredraft import ForedraftError
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter.checkpoint.licenses import copy_license
from foredraft.exporter.checkpoint.repository import Repository
from support import invoke, make_bundle

CARD = "---\nlibrary_name: transformers\nlicense: apache-2.0\n---\n# Můj model\n\n---\nlicense: prose\n---\n"


def licenses_in(bundle):
    return {path.relative_to(bundle).as_posix(): path.read_bytes() for path in bundle.glob("licenses/*/*")}


def test_names_and_files_reach_the_bundle_and_what_is_shipped(stand_in, checkpoint, checkpoints, tmp_path):
    stand_in()
    draft = shutil.copytree(checkpoints[1], tmp_path / "draft")
    (checkpoint / "README.md").write_text(CARD)
    (checkpoint / "LICENSE").write_bytes(b"Terms \xa9\r\n")
    (checkpoint / "USE_POLICY.md").write_bytes(b"Policy")
    (draft / "LICENSES").mkdir()
    (draft / "LICENSES" / "MIT.txt").symlink_to(checkpoint / "USE_POLICY.md")
    full, shipped = tmp_path / "full", tmp_path / "shipped"
    flags = ["--draft", draft, "--backend", "tensorrt", "--precision", "fp32", "-o", full, "--json"]
    exported = json.loads(invoke("export", checkpoint, *flags).stdout)
    assert (exported["path"], exported["origins"]["target"]["license"]) == (str(full), "apache-2.0")
    invoke("build", full, "-o", shipped)
    for bundle in (full, shipped):
        assert licenses_in(bundle) == {
            "licenses/target/LICENSE": b"Terms \xa9\r\n",
            "licenses/target/USE_POLICY.md": b"Policy",
            "licenses/draft/LICENSES_MIT.txt": b"Policy",
        }
        assert [origin.license for origin in open_bundle(bundle).manifest.origins.values()] == ["apache-2.0", None]
    assert "licence apache-2.0" in invoke("inspect", shipped).stdout
    (shipped / "licenses" / "target" / "LICENSE").unlink()
    assert "LICENSE is missing" in invoke("inspect", shipped, status=1).stderr


def test_force_replaces_a_bundles_own_licences_and_no_others(checkpoint, tmp_path):
    (checkpoint / "LICENSE").write_text("Terms")
    bundle = make_bundle(tmp_path / "out", checkpoint)
    (bundle / "licenses" / "ours.txt").touch()
    with pytest.raises(ForedraftError, match="not part of a bundle, such as licenses"):
        make_bundle(bundle, checkpoint, force=True)
    (bundle / "licenses" / "ours.txt").unlink()
    assert list(licenses_in(make_bundle(bundle, checkpoint, force=True))) == ["licenses/target/LICENSE"]


@pytest.mark.parametrize(
    ("card", "name"),
    [
        *((CARD.replace("\n", "\r\n").encode(encoding), "apache-2.0") for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        (b"---\nlicense: other\nlicense_name: qwen-research\n---\n", "qwen-research"),
        (b"---\nlicense: other\n---\n", "other"),
        (b"---\nlicense:\n- mit\n- 1.0\n---", "mit, 1.0"),
        (b"---\nlicense: {a: b}\n---\n", None),
        (b"# No metadata\nlicense: mit\n", None),
        (b"---\n---\n", None),
    ],
)
def test_the_name_is_read_from_the_card_however_it_was_saved(tmp_path, card, name):
    (tmp_path / "README.md").write_bytes(card)
    assert copy_license(Repository(str(tmp_path)), tmp_path / "out", pytest.fail) == name
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("card", [b"---\nlicense: [mit\n---\n", b"---\nlicense: \xe9\n---\n"])
def test_a_card_that_cannot_be_read_is_named_and_stops_nothing(tmp_path, card):
    (tmp_path / "README.md").write_bytes(card)
    notes = []
    assert copy_license(Repository(str(tmp_path)), tmp_path / "out", notes.append) is None
    assert len(notes) == 1 and "README.md can't be read" in notes[0]
