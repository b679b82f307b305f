"""The release that this is. It rises with every release, and CHANGELOG.md has a section for it."""

VERSION = "0.2.0"
