"""The bundle format: its manifest, its graphs' inputs and outputs, and the memory that it needs."""
